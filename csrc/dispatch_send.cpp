#include "dispatch.h"

namespace deep_ep {

bool DispatchStep::send(int ticket, Word round, const DispatchArgs& args) {
  if (round == 0 && !save_picks(args)) return false;
  const Word sequence = lane_.next_sequence();
  if (!lane_.await_credit(sequence)) return false;

  if (round == 0) write_headers(sequence, args);
  const Word begin = std::min(round * args.round_tokens, args.num_tokens);
  const Word end = args.only_counts ? begin : std::min(begin + args.round_tokens, args.num_tokens);
  write_heads(sequence, begin, end, args);
  write_payloads(begin, end, args);
  for (int peer = 0; peer < num_ranks_; ++peer) {
    const Word heads_bytes = counts_[peer] * format_.head_bytes;
    extents_[peer] = {lane_.part_offset(rank_) + header_offset(args) - heads_bytes,
                      heads_bytes + format_.header_bytes + num_bodies_[peer] * format_.body_bytes};
  }
  const Word origin = args.origin ? sequence_of_route(args.origin) : -1 - args.layer;
  lane_.post(sequence, ticket, counts_.data(), extents_.data(), {origin, args.round_tokens, format_.fingerprint});
  return true;
}

// Counts the ids into `tally_`, and copies them to the route, from where all later steps read them.
bool DispatchStep::save_picks(const DispatchArgs& args) {
  tally_.resize(num_ranks_ + route_.num_experts);
  if (!count({args.num_tokens, args.topk_idx, args.id_bytes, &tally_[0], &tally_[num_ranks_], nullptr})) return false;
  for (Word token = 0; token < args.num_tokens; ++token) {
    int32_t* picks = picks_of(args.sent, token);
    for (Word k = 0; k < num_topk_; ++k) picks[k] = read_id(args.topk_idx, args.id_bytes, token * num_topk_ + k);
    if (args.topk_weights) std::memcpy(picks + num_topk_, args.topk_weights + token * num_topk_, 4 * num_topk_);
  }
  return true;
}

void DispatchStep::write_headers(Word sequence, const DispatchArgs& args) {
  std::memcpy(args.sent, &sequence, sizeof sequence);
  const auto per_expert = tally_.begin() + num_ranks_;
  for (int peer = 0; peer < num_ranks_; ++peer) {
    int32_t* header = reinterpret_cast<int32_t*>(header_in(peer, rank_, sequence, args));
    header[0] = args.agreed ? args.agreed[route_.max_tokens_at] : args.num_tokens;
    std::copy(tally_.begin(), per_expert, header + 1);
    std::copy(per_expert + first_expert_[peer], per_expert + first_expert_[peer + 1], header + 1 + num_ranks_);
  }
}

// Gives each token a head at each of its ranks, and notes in `bodies_` where its payload has to go.
void DispatchStep::write_heads(Word sequence, Word begin, Word end, const DispatchArgs& args) {
  find_return_rows(args.sent, route_.rows == kPadded ? args.num_tokens : 0, return_rows_);
  counts_.assign(num_ranks_, 0);
  last_seen_.assign(num_ranks_, -1);
  num_bodies_.assign(num_ranks_, 0);
  last_body_.assign(num_ranks_, -1);
  bodies_.clear();
  body_ends_.assign(1, 0);
  for (int32_t token = begin; token < end; ++token) {
    const int32_t* ids = picks_of(args.sent, token);
    for (Word k = 0; k < num_topk_; ++k) {
      if (ids[k] < 0) continue;
      const int peer = owner_[ids[k]];
      const int32_t return_row = return_rows_[peer]++;
      if (last_seen_[peer] == token) continue;
      last_seen_[peer] = token;

      const int via = peers_.way(peer).via;
      if (!skips_slot(peer, args) && std::exchange(last_body_[via], token) != token) {
        bodies_.push_back(body_of(header_in(via, rank_, sequence, args), num_bodies_[via]++));
      }
      int32_t* head = head_of(header_in(peer, rank_, sequence, args), counts_[peer]++);
      head[format_.body_at] = num_bodies_[via] - 1;
      head[kTokenAt] = token;
      head[kReturnRowAt] = return_row;
      const int32_t first = first_expert_[peer], last = first_expert_[peer + 1];
      for (Word j = 0; j < num_topk_; ++j) head[kPicksAt + j] = ids[j] >= first && ids[j] < last ? ids[j] - first : -1;
      if (args.topk_weights) std::memcpy(head + kPicksAt + num_topk_, ids + num_topk_, 4 * num_topk_);
    }
    body_ends_.push_back(bodies_.size());
  }
}

void DispatchStep::write_payloads(Word begin, Word end, const DispatchArgs& args) const {
  const Fingerprint& kind = format_.fingerprint;
  parallel_for(end - begin, bodies_.size() * format_.token_bytes, args.max_workers, [&](Word from, Word to) {
    std::vector<char> quantized(kind.cast == kNoCast ? 0 : format_.body_bytes);
    for (Word i = from; i < to; ++i) {
      if (body_ends_[i] == body_ends_[i + 1]) continue;
      const char* payload = args.x + (begin + i) * format_.token_bytes;
      const char* scales = args.scales ? args.scales + (begin + i) * kind.scale_bytes : nullptr;
      if (kind.cast != kNoCast) {
        char *new_payload = &quantized[format_.payload_offset], *new_scales = quantized.data();
        rows_.of[kind.dtype].quantize(payload, kind.hidden, kind.cast, new_payload, new_scales);
        payload = new_payload, scales = new_scales;
      }
      for (Word next = body_ends_[i]; next < body_ends_[i + 1]; ++next) {
        if (scales) std::memcpy(bodies_[next], scales, kind.scale_bytes);
        write_message(bodies_[next] + format_.payload_offset, payload, format_.payload_bytes);
      }
    }
  });
}

}  // namespace deep_ep
