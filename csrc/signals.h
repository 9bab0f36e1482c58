// Signal and wait between processes that map each other's buffers.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "contract.h"

namespace deep_ep {

// Wakes the rank that sleeps on a futex word, if it does. A full fence must follow the stores that it waits for.
void wake(int32_t* sleeper);

// A combine by host signals in two goes: to the peers that get this rank's own rows, then to those that get sums.
enum Audience { kEveryone, kDirect, kGathered };

// Maps a rank's loan, given as its words. It returns 0 once that rank can no longer vouch for the memory.
using Borrow = std::function<uintptr_t(int, Word, Word, Word, Word)>;

// The ranks of one buffer, as this process maps them.
class Peers {
 public:
  // `sleepers[r]` is the futex word on which rank r sleeps. A wait keeps its core for `busy_ns` before it sleeps.
  // If there is a `poll`, it calls that in place of both.
  Peers(int rank, std::vector<char*> bases, std::vector<int32_t*> sleepers, std::vector<Way> ways, Word* report,
        Word control_offset, bool can_shrink, Word busy_ns, std::function<void()> poll, Borrow borrow);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(bases_.size()); }
  char* base(int peer) const { return bases_[peer]; }
  Control& control() const { return *reinterpret_cast<Control*>(base(rank_) + control_offset_); }
  bool can_shrink() const { return mask_; }
  // The host sets the mask, between steps.
  bool is_masked(int peer) const { return mask_ && mask_[peer]; }
  const Way& way(int peer) const { return ways_[peer]; }
  bool has_gathered() const { return has_gathered_; }
  bool is_in(Audience audience, int peer) const {
    return !is_masked(peer) && (audience == kEveryone || ways_[peer].is_gathered == (audience == kGathered));
  }
  void count_bytes(int peer, Word num_bytes) const { tables()[size() + peer] += num_bytes; }

  // Stores `value` at `offset` of every rank's buffer, after all that this rank has read or written so far.
  void release(Word offset, Word value, Audience audience = kEveryone) const;

  // Waits until `has_come(peer)` for each rank. Gives up after a few milliseconds, so that Python can look for signals,
  // deaths and the deadline.
  template <class HasCome>
  bool await(Wait wait, Word* wait_stats, const HasCome& has_come) const;
  // Waits until each rank's word, one line after another from `offset` of this buffer, has reached `value`.
  bool acquire(Wait wait, Word offset, Word value, Word* wait_stats = nullptr) const;
  Word* missing() const { return report_ + kColumnsAt + kMissing * size(); }

  // Null, with a report that says to wait for `peer`, if its loan cannot be used.
  const char* borrow(int peer, const Loan& loan) const;

  // Writes a report. Returns false, for the caller to pass on.
  bool fail(Fault fault, Word a = 0, Word b = 0, Word c = 0) const;

  // A barrier. Returns the phases that are left, of those asked for.
  int meet(int phases) const;

 private:
  // The mask, then the bytes sent.
  Word* tables() const { return reinterpret_cast<Word*>(base(rank_) + control_offset_ + (1 + size()) * kLineBytes); }

  int rank_;
  std::vector<char*> bases_;
  std::vector<int32_t*> sleepers_;
  std::vector<Way> ways_;
  Word* report_;
  Word control_offset_, busy_ns_;
  const Word* mask_;
  bool has_gathered_;
  std::function<void()> poll_;
  Borrow borrow_;
};

// Two slots, used in turn by numbered calls.
class Lane {
 public:
  Lane(const Peers& peers, const LaneLayout& layout) : peers_(peers), layout_(layout) {}

  Word next_sequence() const { return counters().sent + 1; }
  Word sequence_of(int ticket) const { return counters().tickets[ticket]; }

  char* slot(int owner, Word sequence) const {
    return head(owner) + layout_.head_bytes + (sequence & 1) * layout_.slot_bytes;
  }
  // What is meant for a masked rank goes to that rank's part of this rank's slot, which nobody reads.
  char* part(int owner, int sender, Word sequence) const {
    if (peers_.is_masked(owner)) std::swap(owner, sender);
    return slot(owner, sequence) + part_offset(sender);
  }
  // Where the rows that `sender` returns by pick are numbered from.
  char* pick_rows(int owner, int sender, Word sequence) const {
    return peers_.can_shrink() ? part(owner, sender, sequence) : slot(owner, sequence);
  }
  Word part_offset(int sender) const { return sender * layout_.part_bytes; }
  Word count(int sender, Word sequence) const {
    return peers_.is_masked(sender) ? 0 : line(peers_.rank(), sender, sequence).count;
  }

  // Whether every rank has read the call that last used this call's slot.
  bool await_credit(Word sequence) const;
  // Tells each rank r that its message, of `counts[r]` records in `extents[r]`, is complete.
  void post(Word sequence, int ticket, const int32_t* counts, const Extent* extents, const Terms& terms,
            Audience audience = kEveryone) const;
  // Whether every rank has posted this call, on the same terms.
  bool await_messages(Word sequence, Word* wait_stats, Wait wait = kMessages) const;
  // Whether the messages to this host's gateways have come too.
  bool await_holders(Word sequence, Word* wait_stats) const;
  // Offers a loan to every rank, and waits until each has offered one too or has posted without.
  bool offer(Word sequence, const Loan& loan) const;
  const Loan* loan_from(int peer, Word sequence) const {
    const CreditLine& theirs = credit_line(peers_.rank(), peer);
    return peer != peers_.rank() && theirs.loan_sequence == sequence ? &theirs.loan : nullptr;
  }
  // Whether the ranks that offered a loan for this call have read it.
  bool await_borrowers(Word sequence) const;
  void give_credit(Word sequence) const;

 private:
  char* head(int owner) const { return peers_.base(owner) + layout_.offset; }
  Word lines_offset(Word sequence) const { return layout_.offset + (sequence & 1) * peers_.size() * kLineBytes; }
  Word credits_offset(Word sequence) const {
    return layout_.offset + layout_.credits_offset + (sequence & 1) * sizeof(Word);
  }
  Line& line(int owner, int sender, Word sequence) const {
    return *reinterpret_cast<Line*>(peers_.base(owner) + lines_offset(sequence) + sender * kLineBytes);
  }
  CreditLine& credit_line(int owner, int peer) const {
    return *reinterpret_cast<CreditLine*>(head(owner) + layout_.credits_offset + peer * kLineBytes);
  }
  Counters& counters() const { return *reinterpret_cast<Counters*>(head(peers_.rank()) + layout_.counters_offset); }

  const Peers& peers_;
  LaneLayout layout_;
};

}  // namespace deep_ep
