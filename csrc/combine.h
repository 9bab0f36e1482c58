// One round of a combine: return the experts' rows to their tokens' ranks, and sum those that arrive.
#pragma once

#include "step.h"

namespace deep_ep {

class CombineStep : public Step {
 public:
  CombineStep(const Peers& peers, const LaneLayout& layout, const RowKernels& rows, const CombineFormat& format)
      : Step(peers, layout, rows, format.route), format_(format) {}

  using Args = CombineArgs;
  bool send(int ticket, Word round, const CombineArgs& args);
  bool forward(int ticket, const CombineArgs& args);
  bool receive(int phases, int ticket, Word round, const CombineArgs& args);

 private:
  // A list of weighted sums of rows.
  struct Sums {
    std::vector<char*> outs;
    std::vector<int32_t> ends;  // sum i has the terms from ends[i] to ends[i + 1]
    std::vector<const char*> rows;
    std::vector<float> weights;

    void clear() { outs.clear(), rows.clear(), weights.clear(), ends.assign(1, 0); }
    void add(const char* row, float weight) { rows.push_back(row), weights.push_back(weight); }
    void close(char* out) { outs.push_back(out), ends.push_back(rows.size()); }
  };

  // What the combine's own arguments say of a pick: which pick of the dispatch it is (or -1), and its weight.
  struct Choice {
    int32_t column;
    float weight;
  };

  // combine_send.cpp
  bool match_picks(const CombineArgs& args);
  bool plan_message(int peer, Word sequence, Word round, const CombineArgs& args);
  bool lend_rows(int peer, Word sequence, const CombineArgs& args);
  bool plan_entry(Word index, char* pick_rows, char* record, const CombineArgs& args);
  void write_messages(bool are_copies, const CombineArgs& args) const;
  void post(Word sequence, int ticket, Audience audience, const CombineArgs& args) const;

  // combine_forward.cpp
  bool plan_host_sums(int peer, Word sequence, const CombineArgs& args);

  // combine_receive.cpp
  bool borrow_rows(Word sequence, const CombineArgs& args);
  bool plan_by_pick(Word sequence, const CombineArgs& args);
  bool plan_by_rank(Word sequence, Word round, const CombineArgs& args);
  void write_outputs(const CombineArgs& args) const;

  // The first entry from `source` whose token is at least `token`.
  Word find_entry(int source, Word token, const CombineArgs& args) const {
    const int32_t* ends = args.sent + route_.rank_ends_at;
    Word high = std::clamp<Word>(ends[source], 0, args.num_entries);
    Word low = source ? std::clamp<Word>(ends[source - 1], 0, high) : 0;
    while (low < high) {
      const Word middle = (low + high) / 2;
      if (entry_of(middle, args)[kTokenAt] < token) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
  const int32_t* entry_of(Word index, const CombineArgs& args) const {
    return args.received + index * route_.entry_words;
  }
  // The row of `x` that a route's `row` names, or null if there is none.
  const char* row_of(Word row, const CombineArgs& args) const {
    if (row < -1) row = flip_repeat(row);
    return row >= 0 && row < args.num_rows ? args.x + row * format_.token_bytes : nullptr;
  }
  Choice* saved_choices(Word sequence, const CombineArgs& args) const {
    return reinterpret_cast<Choice*>(lane_.pick_rows(rank_, rank_, sequence) +
                                     args.round_tokens * num_topk_ * format_.record_bytes);
  }

  // Where the rows that `owner` has for `peer`, on another host, wait for that peer's gateway.
  int32_t* waiting_index(int owner, int peer, Word sequence, const CombineArgs& args) const {
    return reinterpret_cast<int32_t*>(lane_.part(owner, peer, sequence) + args.round_tokens * format_.record_bytes);
  }
  char* waiting_records(int32_t* index, const CombineArgs& args) const {
    return reinterpret_cast<char*>(index) + align(4 * args.round_tokens, kRowAlignment);
  }
  float* weights_in(const char* record) const {
    return reinterpret_cast<float*>(const_cast<char*>(record) + format_.extras_offset);
  }

  // Whether rows travel as they are, with no sum on the expert's rank.
  bool returns_copies() const { return format_.by_pick || route_.rows == kByRank; }
  bool returns_weights() const { return route_.rows != kPadded && format_.fingerprint.has_weights; }
  bool skips_slot(int peer, const CombineArgs& args) const {
    return peer == rank_ && args.in_place && returns_copies() && !format_.fingerprint.use_logfmt;
  }

  const CombineFormat format_;
  Sums sums_;
  std::vector<Choice> choices_;
  std::vector<int32_t> counts_, return_rows_, first_rows_, ranks_;
  std::vector<const char*> returned_, borrowed_;
};

}  // namespace deep_ep
