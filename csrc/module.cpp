// The Python binding of the exchange.
#include <pybind11/functional.h>

#include "binding.h"
#include "combine.h"
#include "dispatch.h"

namespace deep_ep {
namespace {

template <class T>
std::vector<T*> as_pointers(const std::vector<uintptr_t>& addresses) {
  std::vector<T*> pointers;
  for (const uintptr_t address : addresses) pointers.push_back(reinterpret_cast<T*>(address));
  return pointers;
}

template <class StepType, class Format>
void bind_step(py::module_& module, const char* name) {
  py::class_<StepType>(module, name)
      .def(py::init([](const Peers& peers, const py::tuple& lane, size_t instruction_set, const py::tuple& format) {
             return new StepType(peers, from_words<LaneLayout>(lane), *runnable_rows().at(instruction_set).second,
                                 from_words<Format>(format));
           }),
           py::keep_alive<1, 2>())
      .def("run", [](StepType& step, int phases, int ticket, Word round, const py::tuple& words) {
        const auto args = from_words<typename StepType::Args>(words);
        py::gil_scoped_release release;
        if ((phases & kSend) && !step.send(ticket, round, args)) return phases;
        phases &= ~kSend;
        if ((phases & kForward) && !step.forward(ticket, args)) return phases;
        phases &= ~kForward;
        if ((phases & (kPeek | kReceive)) && !step.receive(phases, ticket, round, args)) return phases;
        return (phases & kReclaim) && !step.reclaim(ticket) ? int{kReclaim} : 0;
      });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : runnable_rows()) names.push_back(set.first);
    return names;
  });
  // Stores (offset, value) pairs for a thread that has received them, and wakes the ranks.
  module.def(
      "release",
      [](uintptr_t base, const std::vector<std::pair<Word, Word>>& stores, const std::vector<uintptr_t>& sleepers) {
        for (const auto& [offset, value] : stores) {
          __atomic_store_n(reinterpret_cast<Word*>(base + offset), value, __ATOMIC_RELEASE);
        }
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
        for (const uintptr_t sleeper : sleepers) wake(reinterpret_cast<int32_t*>(sleeper));
      },
      py::call_guard<py::gil_scoped_release>());
  py::class_<Peers>(module, "Peers")
      .def(py::init([](int rank, const std::vector<uintptr_t>& bases, const std::vector<uintptr_t>& sleepers,
                       const std::vector<std::tuple<int, int, bool>>& way_tuples, uintptr_t report, Word control_offset,
                       bool can_shrink, Word busy_ns, std::function<void()> poll, Borrow borrow) {
        std::vector<Way> ways;
        for (const auto& [via, holder, is_gathered] : way_tuples) ways.push_back({via, holder, is_gathered});
        return new Peers(rank, as_pointers<char>(bases), as_pointers<int32_t>(sleepers), ways,
                         reinterpret_cast<Word*>(report), control_offset, can_shrink, busy_ns, poll, borrow);
      }))
      .def("meet", &Peers::meet, py::call_guard<py::gil_scoped_release>());
  py::class_<Router>(module, "Router")
      .def(py::init([](const Peers& peers, const py::tuple& route) {
             return new Router(peers, from_words<RouteFormat>(route));
           }),
           py::keep_alive<1, 2>())
      .def("count", [](Router& router, const py::tuple& words) {
        const auto args = from_words<CountArgs>(words);
        py::gil_scoped_release release;
        return router.count(args) ? 0 : 1;
      });
  bind_step<DispatchStep, DispatchFormat>(module, "DispatchStep");
  bind_step<CombineStep, CombineFormat>(module, "CombineStep");
  bind_pages(module);
  bind_placement(module);
}

}  // namespace deep_ep
