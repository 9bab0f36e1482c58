#include "packing.h"

#include <algorithm>
#include <numeric>
#include <queue>

namespace deep_ep {
namespace {

constexpr double kRounding = 1e-11;  // sums of loads are kept up by adding and subtracting, so they drift
constexpr double kStep = 0.002;      // the share by which `minimize` lowers its aim each time
constexpr int kMostSources = 32;     // the slots of the heavy rank that one step looks at
constexpr double kGoodSwap = 0.2;    // its score, as a share of the heavy rank's penalty
constexpr Word kWriteWork = 8;

}  // namespace

std::vector<int> heaviest_first(const std::vector<double>& values) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](int a, int b) { return values[a] != values[b] ? values[a] > values[b] : a < b; });
  return order;
}

std::vector<int> match(const std::vector<double>& overlaps, int num_bins) {
  std::vector<int> bins(overlaps.size() / num_bins, -1), room(num_bins, bins.size() / num_bins);
  for (const int pair : heaviest_first(overlaps)) {
    const int item = pair / num_bins, bin = pair % num_bins;
    if (bins[item] < 0 && room[bin]) bins[item] = bin, --room[bin];
  }
  return bins;
}

void add_replicas(const std::vector<double>& loads, int num_slots, int most, std::vector<int>& counts) {
  std::priority_queue<std::pair<double, int>> queue;
  const auto offer = [&](int expert) {
    if (counts[expert] < most) queue.emplace(loads[expert] / counts[expert], -expert);
  };
  for (size_t expert = 0; expert < loads.size(); ++expert) offer(expert);
  for (int spare = num_slots - std::accumulate(counts.begin(), counts.end(), 0); spare > 0; --spare) {
    const int expert = -queue.top().second;
    queue.pop();
    ++counts[expert];
    offer(expert);
  }
}

Packing::Packing(std::vector<double> loads, int num_ranks, const std::vector<int>& current)
    : loads_(std::move(loads)),
      num_experts_(loads_.size()),
      num_ranks_(num_ranks),
      per_rank_(current.size() / num_ranks),
      current_(current),
      slots_(current.size(), kEmpty),
      holders_(num_experts_),
      shares_(num_experts_),
      rank_loads_(num_ranks),
      holds_(size_t(num_ranks) * num_experts_) {
  for (size_t slot = 0; slot < current.size(); ++slot) {
    if (current[slot] != kEmpty && !holds(slot / per_rank_, current[slot])) write(slot, current[slot]);
  }
  held_ = holds_;
  counts_moves_ = std::any_of(current.begin(), current.end(), [](int expert) { return expert != kEmpty; });
  const int num_omitted = std::count_if(holders_.begin(), holders_.end(), [](auto& ranks) { return ranks.empty(); });
  drop_surplus(num_omitted - std::count(slots_.begin(), slots_.end(), kEmpty));
  place_missing();
  best_slots_ = slots_, best_heaviest_ = heaviest();
}

double Packing::heaviest() const { return *std::max_element(rank_loads_.begin(), rank_loads_.end()); }

double Packing::excess() const {
  double sum = 0;
  for (const double load : rank_loads_) sum += penalty(load);
  return sum;
}

void Packing::share_out(int expert, double sign) {
  shares_[expert] = loads_[expert] / std::max<size_t>(1, holders_[expert].size());
  for (const int rank : holders_[expert]) rank_loads_[rank] += sign * shares_[expert];
  work_ -= kWriteWork + holders_[expert].size();
}

void Packing::write(int slot, int expert) {
  const int rank = slot / per_rank_, old = std::exchange(slots_[slot], expert);
  if (old != kEmpty) {
    share_out(old, -1);
    holders_[old].erase(std::find(holders_[old].begin(), holders_[old].end(), rank));
    holds_[size_t(rank) * num_experts_ + old] = false;
    share_out(old, 1);
  }
  if (expert != kEmpty) {
    share_out(expert, -1);
    holders_[expert].push_back(rank);
    holds_[size_t(rank) * num_experts_ + expert] = true;
    share_out(expert, 1);
  }
}

void Packing::apply(const Move& move) {
  const int old = slots_[move.slot];
  journal_.emplace_back(move.slot, old);
  write(move.slot, move.expert);
  if (move.other_slot < 0) return;
  journal_.emplace_back(move.other_slot, move.expert);
  write(move.other_slot, old);
}

void Packing::undo() {
  for (; !journal_.empty(); journal_.pop_back()) write(journal_.back().first, journal_.back().second);
}

void Packing::assign(const std::vector<int>& slots) {
  // Two passes, so that no rank holds an expert twice on the way.
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    if (slots_[slot] != slots[slot]) write(slot, kEmpty);
  }
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    if (slots_[slot] != slots[slot]) write(slot, slots[slot]);
  }
}

void Packing::note_best() {
  if (const double now = heaviest(); now < best_heaviest_ - kRounding) best_slots_ = slots_, best_heaviest_ = now;
}

// Frees slots by taking a replica from the experts that miss it least.
void Packing::drop_surplus(int num_needed) {
  std::priority_queue<std::pair<double, int>> queue;
  const auto offer = [&](int expert) {
    if (holders_[expert].size() > 1) queue.emplace(-loads_[expert] / (holders_[expert].size() - 1), expert);
  };
  for (int expert = 0; expert < num_experts_; ++expert) offer(expert);
  for (; num_needed > 0; --num_needed) {
    const int expert = queue.top().second;
    queue.pop();
    const int rank = *std::max_element(holders_[expert].begin(), holders_[expert].end(),
                                       [&](int a, int b) { return rank_loads_[a] < rank_loads_[b]; });
    write(std::find(slots_.begin() + rank * per_rank_, slots_.end(), expert) - slots_.begin(), kEmpty);
    offer(expert);
  }
}

// Fills the empty slots: the heaviest replicas first, each on the lightest rank that can take it.
void Packing::place_missing() {
  std::vector<int> counts(num_experts_);
  for (int expert = 0; expert < num_experts_; ++expert) counts[expert] = std::max<int>(1, holders_[expert].size());
  add_replicas(loads_, slots_.size(), num_ranks_, counts);
  std::vector<double> shares(num_experts_);
  for (int expert = 0; expert < num_experts_; ++expert) shares[expert] = loads_[expert] / counts[expert];
  std::vector<std::vector<int>> empty(num_ranks_);
  for (int slot = slots_.size() - 1; slot >= 0; --slot) {
    if (slots_[slot] == kEmpty) empty[slot / per_rank_].push_back(slot);
  }
  const auto place = [&](int expert) {
    int lightest = -1;
    for (int rank = 0; rank < num_ranks_; ++rank) {
      if (empty[rank].empty() || holds(rank, expert)) continue;
      if (lightest < 0 || rank_loads_[rank] < rank_loads_[lightest]) lightest = rank;
    }
    if (lightest < 0) return false;
    write(empty[lightest].back(), expert);
    empty[lightest].pop_back();
    return true;
  };
  const std::vector<int> order = heaviest_first(shares);
  for (const int expert : order) {
    while (int(holders_[expert].size()) < counts[expert] && place(expert)) continue;
  }
  // The ranks that still have room held the last replicas' experts already. They take the lightest others.
  for (int rank = 0; rank < num_ranks_; ++rank) {
    for (auto next = order.rbegin(); !empty[rank].empty(); ++next) place(*next);
  }
}

// `cost` is the change in the number of experts that ranks must receive, from -2 to 2.
void Packing::consider(Move move, double gain, int cost, Move& best) const {
  static constexpr double kWorth[] = {1, 1, 1, 0.4, 0.2};
  move.score = gain * kWorth[cost + 2];
  if (move.score > best.score) best = move;
}

void Packing::find_swap(int rank, Move& best) {
  const double load = rank_loads_[rank];
  const int num_sources = std::min(per_rank_, kMostSources), first = random_() % per_rank_;
  const int lightest = std::min_element(rank_loads_.begin(), rank_loads_.end()) - rank_loads_.begin();
  work_ -= num_ranks_;
  for (int turn = 0; turn < num_ranks_; ++turn) {
    const int other = (lightest + turn) % num_ranks_;
    const double other_load = rank_loads_[other], gap = load - other_load, before = penalty(load) + penalty(other_load);
    // No swap does better than to make the two ranks equal.
    if (gap <= kRounding || before - 2 * penalty(load - gap / 2) <= best.score) continue;
    for (int source = 0; source < num_sources; ++source) {
      const int slot = rank * per_rank_ + (first + source) % per_rank_, expert = slots_[slot];
      if (holds(other, expert)) continue;
      work_ -= per_rank_;
      for (int other_slot = other * per_rank_; other_slot < (other + 1) * per_rank_; ++other_slot) {
        const int incoming = slots_[other_slot];
        const double shift = shares_[expert] - shares_[incoming];
        if (shift <= kRounding || shift >= gap - kRounding || holds(rank, incoming)) continue;
        const int cost = held(rank, expert) - held(rank, incoming) + held(other, incoming) - held(other, expert);
        consider({slot, incoming, other_slot}, before - penalty(load - shift) - penalty(other_load + shift), cost,
                 best);
      }
    }
  }
}

// The slot's expert loses a replica, and `expert` gains one.
void Packing::try_replacement(int slot, int expert, Move& best) {
  const int rank = slot / per_rank_, old = slots_[slot];
  if (holds(rank, expert)) return;
  const double share = loads_[expert] / (holders_[expert].size() + 1), fall = shares_[expert] - share;
  const double rise = loads_[old] / (holders_[old].size() - 1) - shares_[old];
  double gain = 0;
  for (const int other : holders_[old]) {
    const double change = other == rank ? share - shares_[old] : rise - fall * holds(other, expert);
    gain += penalty(rank_loads_[other]) - penalty(rank_loads_[other] + change);
  }
  for (const int other : holders_[expert]) {
    if (!holds(other, old)) gain += penalty(rank_loads_[other]) - penalty(rank_loads_[other] - fall);
  }
  work_ -= 2 * (holders_[old].size() + holders_[expert].size());
  consider({slot, expert}, gain, held(rank, old) - held(rank, expert), best);
}

// The rank gives up a spare replica, or one of its experts gains a replica elsewhere.
void Packing::find_replacement(int rank, Move& best) {
  const int num_sources = std::min(per_rank_, kMostSources), first = random_() % per_rank_;
  const auto source_slot = [&](int source) { return rank * per_rank_ + (first + source) % per_rank_; };
  for (int source = 0; source < num_sources; ++source) {
    const int slot = source_slot(source);
    if (holders_[slots_[slot]].size() == 1) continue;
    for (int expert = 0; expert < num_experts_; ++expert) try_replacement(slot, expert, best);
  }
  work_ -= slots_.size();
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    if (holders_[slots_[slot]].size() == 1) continue;
    for (int source = 0; source < num_sources; ++source) try_replacement(slot, slots_[source_slot(source)], best);
  }
}

// Makes the best move for the heaviest rank that has one, until no rank above the limit has.
void Packing::descend() {
  std::vector<bool> is_stuck(num_ranks_);
  while (work_ > 0) {
    int rank = -1;
    for (int other = 0; other < num_ranks_; ++other) {
      if (!is_stuck[other] && (rank < 0 || rank_loads_[other] > rank_loads_[rank])) rank = other;
    }
    work_ -= 2 * num_ranks_;
    if (rank < 0 || rank_loads_[rank] <= limit_ + kRounding) return;
    Move best;
    best.score = kRounding * (rank_loads_[rank] - limit_);
    find_swap(rank, best);
    // Replacements take longer to look through, but move one expert where a swap moves two.
    const double enough = counts_moves_ ? kGoodSwap * penalty(rank_loads_[rank]) : 0;
    if (best.slot < 0 || best.score < enough) find_replacement(rank, best);
    if (best.slot < 0) {
      is_stuck[rank] = true;
      continue;
    }
    apply(best);
    note_best();
    is_stuck.assign(num_ranks_, false);
  }
}

// A move at random, to get out of a local minimum.
void Packing::shake() {
  const int heavy = std::max_element(rank_loads_.begin(), rank_loads_.end()) - rank_loads_.begin();
  for (int tries = 0; tries < 16; ++tries) {
    const int slot = random_() % slots_.size(), old = slots_[slot];
    const int other = random_() % 2 ? random_() % slots_.size() : heavy * per_rank_ + random_() % per_rank_;
    const int expert = slots_[other];
    if (holds(slot / per_rank_, expert)) continue;
    if (holders_[old].size() > 1 && random_() % 4) return apply({slot, expert});
    if (!holds(other / per_rank_, old)) return apply({slot, expert, other});
  }
}

bool Packing::reach(double limit, Word work) {
  limit_ = limit, work_ = work;
  descend();
  for (double least = excess(); heaviest() > limit + kRounding;) {
    if (work_ <= 0) return false;
    journal_.clear();
    for (int count = 1 + random_() % 3; count > 0; --count) shake();
    descend();
    if (excess() > least) undo();
    least = excess();
  }
  return true;
}

void Packing::minimize(double floor, Word work) {
  limit_ = floor, work_ = work / 2;
  descend();
  work_ += work / 2;
  while (work_ > 0 && best_heaviest_ > floor + kRounding) {
    reach(std::max(floor, best_heaviest_ * (1 - kStep) - 2 * kRounding), work_);
    note_best();
  }
  assign(best_slots_);
}

void Packing::lower_to(double limit, Word work) {
  reach(limit, work);
  note_best();
  assign(best_slots_);
}

void Packing::adopt(const std::vector<int>& slots) {
  std::vector<double> overlaps(num_ranks_ * num_ranks_);
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    for (int rank = 0; rank < num_ranks_; ++rank)
      overlaps[slot / per_rank_ * num_ranks_ + rank] += held(rank, slots[slot]);
  }
  const std::vector<int> ranks = match(overlaps, num_ranks_);
  std::vector<int> moved(slots.size());
  for (int from = 0; from < num_ranks_; ++from) {
    std::copy_n(&slots[from * per_rank_], per_rank_, &moved[ranks[from] * per_rank_]);
  }
  assign(moved);
}

// Tries to give the slot's rank `expert`, which it once held, in a replacement or a swap.
bool Packing::try_take_back(int slot, int expert) {
  const int old = slots_[slot];
  const auto fits = [&](const Move& move) {
    journal_.clear();
    apply(move);
    if (heaviest() <= limit_ + kRounding) return true;
    undo();
    return false;
  };
  if (holders_[old].size() > 1 && fits({slot, expert})) return true;
  for (const int other : std::vector<int>(holders_[expert])) {
    if (holds(other, old) || held(other, expert) > held(other, old)) continue;
    const double shift = shares_[old] - shares_[expert];
    if (std::max(rank_loads_[slot / per_rank_] - shift, rank_loads_[other] + shift) > limit_) continue;
    const int other_slot = std::find(slots_.begin() + other * per_rank_, slots_.end(), expert) - slots_.begin();
    if (fits({slot, expert, other_slot})) return true;
  }
  return false;
}

void Packing::take_back(double limit, Word work) {
  limit_ = limit, work_ = work;
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (size_t slot = 0; slot < slots_.size() && work_ > 0; ++slot) {
      const int rank = slot / per_rank_;
      for (int once = rank * per_rank_; once < (rank + 1) * per_rank_ && !held(rank, slots_[slot]); ++once, --work_) {
        if (current_[once] != kEmpty && !holds(rank, current_[once]))
          has_changed |= try_take_back(slot, current_[once]);
      }
    }
  }
}

}  // namespace deep_ep
