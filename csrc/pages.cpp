// Copies cache pages, from this process's memory or from another's.
#include <sys/uio.h>

#include <cerrno>

#include "binding.h"
#include "step.h"

namespace deep_ep {
namespace {

// Bytes that every block has, and that are contiguous on both sides. `end` counts the block's bytes up to the last.
struct Run {
  Word from, from_stride, to, to_stride, num_bytes, end;
};

// Copies pieces of one length together, as a core reads memory faster with many loads in flight.
class LocalSink {
 public:
  LocalSink(const RowKernels& rows, bool bypass_cache) : rows_(rows), bypass_cache_(bypass_cache) {}

  void add(char* to, char* from, Word num_bytes) {
    if (!bypass_cache_ || num_bytes < kLeastStreamed) return void(std::memcpy(to, from, num_bytes));
    if (num_bytes != num_bytes_) finish();
    num_bytes_ = num_bytes, to_[count_] = to, from_[count_] = from;
    if (++count_ == kCopyRows) finish();
  }

  int finish() {
    if (count_) rows_.copy(to_, from_, std::exchange(count_, 0), num_bytes_, true);
    return 0;
  }

 private:
  static constexpr Word kLeastStreamed = 256;
  const RowKernels& rows_;
  const bool bypass_cache_;
  char* to_[kCopyRows];
  const char* from_[kCopyRows];
  Word count_ = 0, num_bytes_ = 0;
};

// Has the kernel copy from another process, many pieces to a call.
class ProcessSink {
 public:
  explicit ProcessSink(int pid) : pid_(pid) {}

  void add(char* to, char* from, Word num_bytes) {
    append(to_, num_to_, to, num_bytes);
    append(from_, num_from_, from, num_bytes);
    num_bytes_ += num_bytes;
    if (num_to_ == kPieces || num_from_ == kPieces) finish();
  }

  // Returns an errno, or 0.
  int finish() {
    if (num_bytes_ && !error_) {
      const ssize_t copied = process_vm_readv(pid_, to_, num_to_, from_, num_from_, 0);
      if (copied != num_bytes_) error_ = copied < 0 ? errno : EFAULT;
    }
    num_to_ = num_from_ = num_bytes_ = 0;
    return error_;
  }

 private:
  static constexpr Word kPieces = 512;

  static void append(iovec* pieces, Word& count, char* start, size_t num_bytes) {
    if (count && static_cast<char*>(pieces[count - 1].iov_base) + pieces[count - 1].iov_len == start) {
      pieces[count - 1].iov_len += num_bytes;
    } else {
      pieces[count++] = {start, num_bytes};
    }
  }

  const int pid_;
  iovec to_[kPieces], from_[kPieces];
  Word num_to_ = 0, num_from_ = 0, num_bytes_ = 0;
  int error_ = 0;
};

[[noreturn]] void raise_os_error(int error) {
  errno = error;
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

// The blocks' runs, one block after another, are a stream of bytes. A call copies any range of it.
class PageRuns {
 public:
  PageRuns(const py::bytes& table, int pid, bool bypass_cache)
      : pid_(pid), bypass_cache_(bypass_cache), rows_(*runnable_rows().front().second) {
    const std::string_view words = table;
    runs_.resize(words.size() / sizeof(Run));
    if (runs_.empty()) throw py::value_error("There are no runs");
    std::memcpy(runs_.data(), words.data(), runs_.size() * sizeof(Run));
  }

  void copy(const std::vector<Word>& from_ids, const std::vector<Word>& to_ids, Word begin, Word end, Word from_shift,
            Word to_shift, Word max_threads) const {
    const Word num_bytes = end - begin, num_blocks = std::min(from_ids.size(), to_ids.size());
    if (begin < 0 || num_bytes < 0 || end > num_blocks * runs_.back().end) throw py::value_error("Bad byte range");
    int error = 0;
    const auto copy_share = [&](Word first_line, Word last_line) {
      const Word first = begin + first_line * 64, last = std::min(end, begin + last_line * 64);
      const auto walk = [&](auto sink) {
        Word block = first / runs_.back().end, at = first % runs_.back().end;
        auto run = std::partition_point(runs_.begin(), runs_.end(), [&](const Run& each) { return each.end <= at; });
        for (Word left = last - first, skip = at - (run->end - run->num_bytes); left > 0; skip = 0) {
          const Word size = std::min(run->num_bytes - skip, left);
          sink.add(reinterpret_cast<char*>(to_shift + run->to + to_ids[block] * run->to_stride + skip),
                   reinterpret_cast<char*>(from_shift + run->from + from_ids[block] * run->from_stride + skip), size);
          left -= size;
          if (++run == runs_.end()) run = runs_.begin(), ++block;
        }
        if (const int failure = sink.finish()) __atomic_store_n(&error, failure, __ATOMIC_RELAXED);
      };
      pid_ ? walk(ProcessSink(pid_)) : walk(LocalSink(rows_, bypass_cache_));
    };
    {
      py::gil_scoped_release release;
      parallel_for((num_bytes + 63) / 64, num_bytes, max_threads, copy_share);
    }
    if (error) raise_os_error(error);
  }

 private:
  std::vector<Run> runs_;
  const int pid_;
  const bool bypass_cache_;
  const RowKernels& rows_;
};

}  // namespace

void bind_pages(py::module_& module) {
  py::class_<PageRuns>(module, "PageRuns").def(py::init<const py::bytes&, int, bool>()).def("copy", &PageRuns::copy);
  // Reads a word of this process (pid 0) or another, after all that this thread has read so far.
  module.def("load_word", [](int pid, uintptr_t address) {
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (!pid) return __atomic_load_n(reinterpret_cast<Word*>(address), __ATOMIC_ACQUIRE);
    Word word;
    ProcessSink sink(pid);
    sink.add(reinterpret_cast<char*>(&word), reinterpret_cast<char*>(address), sizeof word);
    if (const int error = sink.finish()) raise_os_error(error);
    return word;
  });
  // Writes a word, before all that this thread writes next.
  module.def("store_word", [](uintptr_t address, Word word) {
    __atomic_store_n(reinterpret_cast<Word*>(address), word, __ATOMIC_RELEASE);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
  });
}

}  // namespace deep_ep
