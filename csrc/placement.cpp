#include "binding.h"

namespace deep_ep {

void bind_placement(py::module_&) {}

}  // namespace deep_ep
