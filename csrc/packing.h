// Replicas of experts in the slots of one node's ranks, and a local search that evens out the ranks' loads.
#pragma once

#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "contract.h"

namespace deep_ep {

constexpr int kEmpty = -1;

// The indices of `values`, largest value first. Equal values keep their order.
std::vector<int> heaviest_first(const std::vector<double>& values);

// Puts items in `num_bins` bins of equal size, the pairs with the largest `overlaps` [item, bin] first.
std::vector<int> match(const std::vector<double>& overlaps, int num_bins);

// Gives each spare slot to the expert with the most load per replica. No expert gets more than `most`.
void add_replicas(const std::vector<double>& loads, int num_slots, int most, std::vector<int>& counts);

// An expert's load is shared equally by its replicas. No rank holds an expert twice, so a rank must have fewer slots
// than there are experts. Loads are at most 1.
class Packing {
 public:
  // Keeps as much of `current` as it can. That may have empty slots, and repeat or omit experts.
  Packing(std::vector<double> loads, int num_ranks, const std::vector<int>& current);

  const std::vector<int>& slots() const { return slots_; }
  double heaviest() const;

  // Lowers the heaviest rank towards `floor`. `work` bounds the search, in moves looked at.
  void minimize(double floor, Word work);
  // Tries to bring every rank down to `limit`, and prefers moves that bring few new experts to a rank.
  bool reach(double limit, Word work);
  // Like `reach`, but ends with the lowest heaviest rank that it has seen.
  void lower_to(double limit, Word work);
  // Takes over another packing's ranks, each where it finds the most of its experts in place.
  void adopt(const std::vector<int>& slots);
  // Takes back the moves that are not needed to stay within `limit`.
  void take_back(double limit, Word work);

 private:
  struct Move {
    int slot = -1, expert = -1;  // the slot gets this expert,
    int other_slot = -1;         // and in a swap, this one gets the slot's
    double score = 0;
  };

  bool holds(int rank, int expert) const { return holds_[size_t(rank) * num_experts_ + expert]; }
  bool held(int rank, int expert) const { return held_[size_t(rank) * num_experts_ + expert]; }
  double penalty(double load) const { return load > limit_ ? (load - limit_) * (load - limit_) : 0; }
  double excess() const;

  void write(int slot, int expert);
  void share_out(int expert, double sign);
  void apply(const Move& move);
  void undo();
  void assign(const std::vector<int>& slots);
  void note_best();

  void drop_surplus(int num_needed);
  void place_missing();

  void descend();
  void shake();
  void consider(Move move, double gain, int cost, Move& best) const;
  void find_swap(int rank, Move& best);
  void find_replacement(int rank, Move& best);
  void try_replacement(int slot, int expert, Move& best);
  bool try_take_back(int slot, int expert);

  const std::vector<double> loads_;
  const int num_experts_, num_ranks_, per_rank_;
  const std::vector<int> current_;
  std::vector<int> slots_;
  std::vector<std::vector<int>> holders_;  // each expert's ranks
  std::vector<double> shares_, rank_loads_;
  std::vector<uint8_t> holds_, held_;  // [rank, expert]: now, and in `current`

  bool counts_moves_ = false;  // whether `current` has any expert
  double limit_ = 0;
  Word work_ = 0;
  std::vector<std::pair<int, int>> journal_;  // slots that were written, and what they held
  std::vector<int> best_slots_;
  double best_heaviest_ = 0;
  std::minstd_rand random_;  // the standard fixes its numbers, so every rank makes the same plan
};

}  // namespace deep_ep
