#include "signals.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

namespace deep_ep {
namespace {

constexpr Word kSpinNs = 20'000;       // after this a busy wait offers its core to others
constexpr Word kSliceNs = 20'000'000;  // after this it returns to Python
constexpr long kNapNs = 2'000'000;     // a rank that runs Triton kernels wakes nobody, so sleep is short

Word now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

Audience audience_of(Wait wait) { return wait == kNeighbours ? kDirect : kEveryone; }

bool has_reached(const Word& word, Word value) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE) >= value; }

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void wake(int32_t* sleeper) {
  if (__atomic_load_n(sleeper, __ATOMIC_RELAXED) && __atomic_exchange_n(sleeper, 0, __ATOMIC_RELAXED)) {
    syscall(SYS_futex, sleeper, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
}

Peers::Peers(int rank, std::vector<char*> bases, std::vector<int32_t*> sleepers, std::vector<Way> ways, Word* report,
             Word control_offset, bool can_shrink, Word busy_ns, std::function<void()> poll, Borrow borrow)
    : rank_(rank),
      bases_(std::move(bases)),
      sleepers_(std::move(sleepers)),
      ways_(std::move(ways)),
      report_(report),
      control_offset_(control_offset),
      busy_ns_(busy_ns),
      mask_(can_shrink ? tables() : nullptr),
      has_gathered_(std::any_of(ways_.begin(), ways_.end(), [](const Way& way) { return way.is_gathered; })),
      poll_(std::move(poll)),
      borrow_(std::move(borrow)) {}

void Peers::release(Word offset, Word value, Audience audience) const {
  for (int peer = 0; peer < size(); ++peer) {
    if (is_in(audience, peer)) __atomic_store_n(reinterpret_cast<Word*>(base(peer) + offset), value, __ATOMIC_RELEASE);
  }
  // Pairs with the fence in await(): either the sleeper sees the word, or this rank sees the sleeper.
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  for (int32_t* sleeper : sleepers_) wake(sleeper);
}

template <class HasCome>
bool Peers::await(Wait wait, Word* wait_stats, const HasCome& has_come) const {
  Word *missing = this->missing(), *totals = report_ + kColumnsAt + kWaitedNs * size();
  int num_missing = 0;
  for (int peer = 0; peer < size(); ++peer) num_missing += missing[peer] = is_in(audience_of(wait), peer);
  // Each rank that is still missing is charged the time since the last look.
  const auto look = [&](Word waited_ns) {
    for (int peer = 0; peer < size(); ++peer) {
      if (!missing[peer]) continue;
      if (wait_stats) wait_stats[peer] += waited_ns;
      totals[peer] += waited_ns;
      if (has_come(peer)) {
        missing[peer] = 0;
        --num_missing;
      }
    }
    return num_missing == 0;
  };
  if (look(0)) return true;

  int32_t* sleeper = sleepers_[rank_];
  const Word start = now_ns();
  for (Word last = start; last - start < kSliceNs;) {
    if (poll_) {
      poll_();
      sched_yield();  // ranks in other containers may share this core unseen
    } else if (last - start < std::min(kSpinNs, busy_ns_)) {
      relax();
    } else if (last - start < busy_ns_) {
      sched_yield();
    } else {
      __atomic_store_n(sleeper, 1, __ATOMIC_RELAXED);
      __atomic_thread_fence(__ATOMIC_SEQ_CST);
      const timespec nap{0, kNapNs};
      if (!look(0)) syscall(SYS_futex, sleeper, FUTEX_WAIT, 1, &nap, nullptr, 0);
      __atomic_store_n(sleeper, 0, __ATOMIC_RELAXED);
    }
    const Word now = now_ns();
    if (look(now - std::exchange(last, now))) return true;
  }
  report_[kPositionAt] = control().resets;
  report_[kPositionAt + 1] = 3 * control().sends + wait;
  return fail(kWaiting);
}

bool Peers::acquire(Wait wait, Word offset, Word value, Word* wait_stats) const {
  const char* words = base(rank_) + offset;
  return await(wait, wait_stats,
               [&](int peer) { return has_reached(*reinterpret_cast<const Word*>(words + peer * kLineBytes), value); });
}

const char* Peers::borrow(int peer, const Loan& loan) const {
  const uintptr_t address = borrow_(peer, loan.fd, loan.name[0], loan.name[1], loan.num_bytes);
  if (!address) await(kMessages, nullptr, [&](int other) { return other != peer; });
  return reinterpret_cast<const char*>(address);
}

bool Peers::fail(Fault fault, Word a, Word b, Word c) const {
  const Word words[] = {fault, a, b, c};
  std::memcpy(report_ + (fault >= kBadId ? kRefusalAt : kFaultAt), words, sizeof words);
  return false;
}

int Peers::meet(int phases) const {
  const Word lines = control_offset_ + kLineBytes;
  if (phases & kSend) {
    ++control().sends;
    release(lines + rank_ * kLineBytes, ++control().meetings);
  }
  return !(phases & kReceive) || acquire(kMessages, lines, control().meetings) ? 0 : kReceive;
}

bool Lane::await_credit(Word sequence) const { return peers_.acquire(kCredit, credits_offset(sequence), sequence - 2); }

void Lane::post(Word sequence, int ticket, const int32_t* counts, const Extent* extents, const Terms& terms,
                Audience audience) const {
  for (int peer = 0; peer < peers_.size(); ++peer) {
    if (!peers_.is_in(audience, peer)) continue;
    peers_.count_bytes(peer, kLineBytes + extents[peer].num_bytes);
    Line& theirs = line(peer, peers_.rank(), sequence);
    theirs.count = counts[peer];
    theirs.terms = terms;
    theirs.extent = extents[peer];
  }
  peers_.control().sends += audience != kGathered;
  counters().sent = counters().tickets[ticket] = sequence;
  peers_.release(lines_offset(sequence) + peers_.rank() * kLineBytes, sequence, audience);
}

bool Lane::await_messages(Word sequence, Word* wait_stats, Wait wait) const {
  if (!peers_.acquire(wait, lines_offset(sequence), sequence, wait_stats)) return false;
  const int rank = peers_.rank();
  const Line& mine = line(rank, rank, sequence);
  for (int peer = 0; peer < peers_.size(); ++peer) {
    if (!peers_.is_in(audience_of(wait), peer)) continue;
    const Line& theirs = line(rank, peer, sequence);
    if (theirs.sequence != sequence) return peers_.fail(kCorrupt, peer);
    if (std::memcmp(&theirs.terms, &mine.terms, sizeof(Terms))) {
      return peers_.fail(kMismatch, peer, lines_offset(sequence));
    }
  }
  return true;
}

bool Lane::await_holders(Word sequence, Word* wait_stats) const {
  const auto has_come = [&](int peer) {
    return has_reached(line(peers_.way(peer).holder, peer, sequence).sequence, sequence);
  };
  if (!peers_.has_gathered() || peers_.await(kMessages, wait_stats, has_come)) return true;
  for (int peer = 0; peer < peers_.size(); ++peer) {
    if (!has_come(peer)) peers_.missing()[peers_.way(peer).holder] = 1;  // a relay cannot deliver to a stopped rank
  }
  return false;
}

bool Lane::offer(Word sequence, const Loan& loan) const {
  const int rank = peers_.rank();
  if (credit_line(rank, rank).loan_sequence != sequence) {  // or else this is a second try, and peers may be reading it
    for (int peer = 0; peer < peers_.size(); ++peer) credit_line(peer, rank).loan = loan;
    peers_.release(reinterpret_cast<char*>(&credit_line(rank, rank).loan_sequence) - peers_.base(rank), sequence);
  }
  return peers_.await(kCredit, nullptr, [&](int peer) {
    return has_reached(credit_line(rank, peer).loan_sequence, sequence) ||
           has_reached(line(rank, peer, sequence).sequence, sequence);
  });
}

bool Lane::await_borrowers(Word sequence) const {
  return peers_.await(kCredit, nullptr, [&](int peer) {
    return !loan_from(peer, sequence) || has_reached(credit_line(peers_.rank(), peer).credits[sequence & 1], sequence);
  });
}

void Lane::give_credit(Word sequence) const {
  peers_.release(credits_offset(sequence) + peers_.rank() * kLineBytes, sequence);
}

}  // namespace deep_ep
