// What the files that bind kernels to Python share. They trust their callers for every address and size.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "rows.h"

namespace py = pybind11;

namespace deep_ep {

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

// The row kernels that this processor can run, fastest first.
inline std::vector<std::pair<std::string, const RowKernels*>> runnable_rows() {
  std::vector<std::pair<std::string, const RowKernels*>> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.emplace_back("avx512", &kAvx512Rows);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) sets.emplace_back("avx2", &kAvx2Rows);
#endif
  sets.emplace_back("baseline", &kBaselineRows);
  return sets;
}

void bind_pages(py::module_& module);
void bind_placement(py::module_& module);

}  // namespace deep_ep
