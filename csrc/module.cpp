// The Python binding. It trusts its caller, deep_ep_py/kernels/cpu.py, for every address and size.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <utility>

#include "combine.h"
#include "dispatch.h"

namespace py = pybind11;

namespace deep_ep {
namespace {

// Reads a flat tuple of integers as a struct of as many words.
template <class Struct>
Struct from_words(const py::tuple& tuple) {
  Word words[sizeof(Struct) / sizeof(Word)];
  if (tuple.size() != std::size(words)) throw py::value_error("deep_ep_py._native is out of date: build it again");
  for (size_t i = 0; i < std::size(words); ++i) {
    words[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), i));
    if (words[i] == -1 && PyErr_Occurred()) throw py::error_already_set();
  }
  Struct result;
  std::memcpy(&result, words, sizeof result);
  return result;
}

template <class T>
std::vector<T*> as_pointers(const std::vector<uintptr_t>& addresses) {
  std::vector<T*> pointers;
  for (const uintptr_t address : addresses) pointers.push_back(reinterpret_cast<T*>(address));
  return pointers;
}

// The row kernels that this processor can run, fastest first.
std::vector<std::pair<std::string, const RowKernels*>> runnable_rows() {
  std::vector<std::pair<std::string, const RowKernels*>> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.emplace_back("avx512", &kAvx512Rows);
  }
  if (__builtin_cpu_supports("avx2")) sets.emplace_back("avx2", &kAvx2Rows);
#endif
  sets.emplace_back("baseline", &kBaselineRows);
  return sets;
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
        return phases && !step.receive(phases, ticket, round, args) ? phases : 0;
      });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : runnable_rows()) names.push_back(set.first);
    return names;
  });
  // Stores (offset, value) pairs for a thread that has received them, and wakes the rank.
  module.def(
      "release",
      [](uintptr_t base, const std::vector<std::pair<Word, Word>>& stores, uintptr_t sleeper) {
        for (const auto& [offset, value] : stores) {
          __atomic_store_n(reinterpret_cast<Word*>(base + offset), value, __ATOMIC_RELEASE);
        }
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
        wake(reinterpret_cast<int32_t*>(sleeper));
      },
      py::call_guard<py::gil_scoped_release>());
  py::class_<Peers>(module, "Peers")
      .def(py::init([](int rank, const std::vector<uintptr_t>& bases, const std::vector<uintptr_t>& sleepers,
                       uintptr_t report, Word control_offset, Word busy_ns) {
        return new Peers(rank, as_pointers<char>(bases), as_pointers<int32_t>(sleepers),
                         reinterpret_cast<Word*>(report), control_offset, busy_ns);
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
}

}  // namespace deep_ep
