// As a gateway: sums the rows that the ranks of this host have for each token of another host's rank.
#include "combine.h"

namespace deep_ep {

bool CombineStep::forward(int ticket, const CombineArgs& args) {
  if (!format_.by_host || !peers_.has_gathered()) return true;
  const Word sequence = lane_.sequence_of(ticket);
  if (!lane_.await_messages(sequence, nullptr, kNeighbours)) return false;

  ranks_.clear();
  for (int peer = 0; peer < num_ranks_; ++peer) {
    if (!peers_.way(peer).is_gathered) ranks_.push_back(peer);
  }
  sums_.clear();
  counts_.assign(num_ranks_, 0);
  for (int peer = 0; peer < num_ranks_; ++peer) {
    const Way& way = peers_.way(peer);
    if (way.is_gathered && way.holder == rank_ && !plan_host_sums(peer, sequence, args)) return false;
    extents_[peer] = {lane_.part_offset(rank_), counts_[peer] * format_.record_bytes};
  }
  write_messages(false, args);
  post(sequence, ticket, kGathered, args);
  return true;
}

// `ranks_` lists this host's ranks.
bool CombineStep::plan_host_sums(int peer, Word sequence, const CombineArgs& args) {
  for (Word token = 0; token < args.round_tokens; ++token) {
    const size_t first = sums_.rows.size();
    for (const int neighbour : ranks_) {
      int32_t* index = waiting_index(neighbour, peer, sequence, args);
      const Word place = index[token];
      if (place < -1 || place >= args.round_tokens) return peers_.fail(kCorrupt, neighbour);
      if (place >= 0) sums_.add(waiting_records(index, args) + place * format_.record_bytes, 1);
    }
    if (first == sums_.rows.size()) continue;
    char* record = lane_.part(peer, rank_, sequence) + counts_[peer]++ * format_.record_bytes;
    sums_.close(record);
    for (Word k = 0; returns_weights() && k < num_topk_; ++k) {
      float total = 0;
      for (size_t i = first; i < sums_.rows.size(); ++i) total += weights_in(sums_.rows[i])[k];
      weights_in(record)[k] = total;
    }
  }
  return true;
}

}  // namespace deep_ep
