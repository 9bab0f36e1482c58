// The C++ side of deep_ep_py/kernels/interface.py and deep_ep_py/layout.py, which say what each field means.
// Python hands these structs over as flat tuples of integers, so every field is one word and the order must match.
#pragma once

#include <cstdint>

namespace deep_ep {

using Word = int64_t;

constexpr Word kLineBytes = 128;
constexpr Word kGroup = 128;
constexpr Word kRowAlignment = 64;

constexpr Word align(Word value, Word alignment) { return (value + alignment - 1) / alignment * alignment; }

enum Phase : int { kSend = 1, kForward = 2, kPeek = 4, kReceive = 8, kReclaim = 16 };
enum Dtype : Word { kBfloat16, kFloat16, kFloat32 };
enum Rows : Word { kPadded, kByRank, kPacked };
enum Cast : Word { kNoCast, kFp8, kFp8RoundScale, kFp8Ue8m0 };
enum Fault : Word {
  kWaiting = 1,
  kMismatch = 3,
  kCorrupt,
  kTooManyRows,
  kBadId = 8,
  kNotDispatched,
  kWeightChanged,
};
enum ReportWord : Word { kFaultAt = 0, kRefusalAt = 4, kPositionAt = 8, kColumnsAt = 16 };
enum Column : Word { kMissing, kWaitedNs };
enum Wait : Word { kNeighbours, kMessages, kCredit };

struct Control {
  Word meetings, failed, refused, resets, sends;
};

// A peer's entries in deep_ep_py/topology.py.
struct Way {
  int via, holder;
  bool is_gathered;
};

struct LaneLayout {
  Word offset, credits_offset, counters_offset, head_bytes, part_bytes, slot_bytes;
};

struct Fingerprint {
  Word call, dtype, hidden, num_topk, num_experts, has_weights, cast, scale_bytes, use_logfmt;
};

// What all ranks must have in common in one call.
struct Terms {
  Word origin, round_tokens;
  Fingerprint fingerprint;
};

// A message's place in its slot. Only a link that has to carry it reads this.
struct Extent {
  Word offset, num_bytes;
};

struct Line {
  Word sequence, count;
  Terms terms;
  Extent extent;
};

// Memory that other processes can map.
struct Loan {
  Word fd, name[2], num_bytes;
};

struct CreditLine {
  Word credits[2], loan_sequence;
  Loan loan;
};

struct Counters {
  Word sent, finished, tickets[4];
};

struct RouteFormat {
  Word rank, num_ranks, num_experts, num_local_experts, num_topk, rows;
  Word max_tokens_at, rank_ends_at, expert_counts_at, expert_ends_at, matrix_at, headers_at, cursors_at;
  Word tokens_at, entry_words;
};

// The words of a head, and of an entry in a route's received block. K picks and K weights follow.
enum EntryWord : Word { kTokenAt, kReturnRowAt, kPicksAt };

struct DispatchFormat {
  Fingerprint fingerprint;
  RouteFormat route;
  Word token_bytes, payload_bytes, header_bytes, body_at, head_bytes, payload_offset, body_bytes;
};

struct CombineFormat {
  Fingerprint fingerprint;
  RouteFormat route;
  Word by_pick, by_host, token_bytes, extras_offset, record_bytes;
};

struct CountArgs {
  Word num_tokens;
  const void* topk_idx;
  Word id_bytes;
  int32_t *per_rank, *per_expert;
  bool* in_rank;
};

struct DispatchArgs {
  Word num_tokens, round_tokens, max_workers, in_place;
  const char* x;
  const void* topk_idx;
  Word id_bytes;
  const float* topk_weights;
  int32_t *sent, *received;
  Word num_entries, num_rows;
  char *recv_x, *recv_scales;
  Word scale_stride;
  int32_t* expert_stats;
  Word* wait_stats;
  Word layer;
  int32_t* src_info;
  Word* layout_range;
  const char* scales;
  const int32_t* origin;
  Word* recv_topk_idx;
  float* recv_topk_weights;
  Word alignment, zero_padding, token_bound, only_counts;
  const int32_t* agreed;
};

struct CombineArgs {
  Word num_tokens, round_tokens, max_workers, in_place;
  const char* x;
  Word num_rows;
  const int32_t *sent, *received;
  Word num_entries;
  char* out;
  const void* topk_idx;
  Word id_bytes;
  const float* topk_weights;
  Word* wait_stats;
  const Loan* loan;
  const float* row_weights;
  float* out_weights;
  const char* biases[2];
};

}  // namespace deep_ep
