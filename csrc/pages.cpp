#include "binding.h"

namespace deep_ep {

void bind_pages(py::module_&) {}

}  // namespace deep_ep
