// One round of a dispatch: pack tokens for their ranks, and unpack those that arrive.
#pragma once

#include "step.h"

namespace deep_ep {

class DispatchStep : public Step {
 public:
  DispatchStep(const Peers& peers, const LaneLayout& layout, const RowKernels& rows, const DispatchFormat& format)
      : Step(peers, layout, rows, format.route),
        format_(format),
        header_words_(1 + num_ranks_ + route_.num_local_experts),
        headers_(route_.rows == kPadded ? num_ranks_ * header_words_ : 0) {}

  using Args = DispatchArgs;
  bool send(int ticket, Word round, const DispatchArgs& args);
  bool forward(int, const DispatchArgs&) const { return true; }  // neighbours read a gateway's slot themselves
  bool receive(int phases, int ticket, Word round, const DispatchArgs& args);

 private:
  // A row of the output, and where its bytes are.
  struct Move {
    const char *payload, *scales;
    int32_t row, expert;
  };

  // dispatch_send.cpp
  bool save_picks(const DispatchArgs& args);
  void write_headers(Word sequence, const DispatchArgs& args);
  void write_heads(Word sequence, Word begin, Word end, const DispatchArgs& args);
  void write_payloads(Word begin, Word end, const DispatchArgs& args) const;

  // dispatch_receive.cpp
  int32_t* kept_header(int source, const DispatchArgs& args);
  void keep_headers(Word sequence, const DispatchArgs& args);
  bool read_headers(const DispatchArgs& args, Word& num_rows);
  bool place_records(int source, Word sequence, const DispatchArgs& args);
  bool place_picks(const int32_t* head, int32_t* entry, int32_t* cursors, Move move, const DispatchArgs& args);
  void copy_payloads(const DispatchArgs& args) const;
  void transpose_scales(const DispatchArgs& args);
  void zero_gaps(const DispatchArgs& args) const;
  char* scales_of(Word row, const DispatchArgs& args) const;

  Word header_offset(const DispatchArgs& args) const {
    return align(args.round_tokens * format_.head_bytes, kLineBytes);
  }
  char* header_in(int owner, int sender, Word sequence, const DispatchArgs& args) const {
    return lane_.part(owner, sender, sequence) + header_offset(args);
  }
  int32_t* head_of(char* header, Word index) const {
    return reinterpret_cast<int32_t*>(header - (index + 1) * format_.head_bytes);
  }
  char* body_of(char* header, Word index) const { return header + format_.header_bytes + index * format_.body_bytes; }

  bool skips_slot(int peer, const DispatchArgs& args) const {
    return peer == rank_ && args.in_place && format_.fingerprint.cast == kNoCast;
  }

  const DispatchFormat format_;
  const Word header_words_;
  std::vector<int32_t> headers_, counts_, num_bodies_, last_body_, return_rows_, body_ends_, tally_;
  std::vector<char*> bodies_;
  std::vector<Move> moves_, sorted_moves_;
};

}  // namespace deep_ep
