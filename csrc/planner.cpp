#include "planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <set>

#include "packing.h"

namespace deep_ep {
namespace {

constexpr Word kWorkPerSlot = 600, kLeastWork = 150'000;  // for a layer, in moves looked at
constexpr Word kExtraWork = 20;       // times as much again, for a plan that the greedy method still beats
constexpr Word kRepairWork = 3;       // times as much, to mend the current placement before taking the fresh one
constexpr double kNearEnough = 1e-4;  // above a node's mean load, as a share of it
constexpr double kRounded = 1 + 1e-12;
constexpr int kMostGroupSwaps = 64, kMostHomes = 6;

using Homes = std::vector<int>;  // each group's node

// Puts the heaviest item first, each in the lightest bin that has room. Bins take equally many.
std::vector<int> pack_greedily(const std::vector<double>& items, int num_bins) {
  std::vector<int> bins(items.size()), room(num_bins, items.size() / num_bins);
  std::vector<double> sums(num_bins);
  for (const int item : heaviest_first(items)) {
    const int bin = bins[item] = std::min_element(sums.begin(), sums.end()) - sums.begin();
    sums[bin] = --room[bin] ? sums[bin] + items[item] : INFINITY;
  }
  return bins;
}

std::vector<double> sums_of(const std::vector<double>& items, const std::vector<int>& bins, int num_bins) {
  std::vector<double> sums(num_bins);
  for (size_t item = 0; item < items.size(); ++item) sums[bins[item]] += items[item];
  return sums;
}

double largest(const std::vector<double>& values) { return *std::max_element(values.begin(), values.end()); }

class LayerPlanner {
 public:
  LayerPlanner(const Topology& topology, const double* loads)
      : num_nodes_(topology.num_nodes),
        ranks_per_node_(topology.num_ranks / num_nodes_),
        slots_per_node_(topology.num_slots / num_nodes_),
        slots_per_rank_(topology.num_slots / topology.num_ranks),
        group_size_(topology.num_experts / topology.num_groups),
        work_(std::max(kLeastWork, kWorkPerSlot * topology.num_slots) / num_nodes_),
        loads_(loads, loads + topology.num_experts),
        group_loads_(topology.num_groups) {
    int exponent;  // a power of two scales without rounding
    std::frexp(largest(loads_), &exponent);
    for (size_t expert = 0; expert < loads_.size(); ++expert) {
      group_loads_[expert / group_size_] += loads_[expert] = std::ldexp(loads_[expert], -exponent);
    }
  }

  std::vector<int> plan(const Word* current, double tolerance) const {
    const Plan fresh = plan_afresh();
    if (!current) return fresh.slots;
    const std::vector<int> before(current, current + fresh.slots.size());
    return keep_places(before, plan_from(before, fresh, fresh.heaviest * (1 + tolerance * (1 - 1e-6))).slots);
  }

 private:
  struct Plan {
    Homes homes;
    std::vector<int> slots = {};
    double heaviest = 0;
  };

  // One node's part of the problem, with its experts numbered from 0.
  struct Node {
    std::vector<int> experts;
    std::vector<double> loads;
    double mean = 0;  // for each rank
  };

  Node node_of(const Homes& homes, int index) const {
    Node node;
    for (size_t group = 0; group < homes.size(); ++group) {
      for (int i = 0; i < group_size_ && homes[group] == index; ++i) {
        node.experts.push_back(group * group_size_ + i);
        node.loads.push_back(loads_[node.experts.back()]);
      }
    }
    node.mean = std::accumulate(node.loads.begin(), node.loads.end(), 0.0) / ranks_per_node_;
    return node;
  }

  // The slots of node `index`, in the node's own numbers. Other nodes' experts leave a slot empty.
  std::vector<int> slots_of(const Node& node, const std::vector<int>& slots, int index) const {
    std::vector<int> found;
    for (int slot = index * slots_per_node_; slot < (index + 1) * slots_per_node_; ++slot) {
      const auto at = std::lower_bound(node.experts.begin(), node.experts.end(), slots[slot]);
      found.push_back(at != node.experts.end() && *at == slots[slot] ? at - node.experts.begin() : kEmpty);
    }
    return found;
  }

  static void append(const Node& node, const Packing& packing, Plan& plan) {
    for (const int expert : packing.slots()) plan.slots.push_back(node.experts[expert]);
    plan.heaviest = std::max(plan.heaviest, packing.heaviest());
  }

  // Where each rank has room for all its node's experts, equal ranks are perfectly balanced.
  bool append_if_all_fit(const Node& node, Plan& plan) const {
    if (slots_per_rank_ < int(node.experts.size())) return false;
    for (int slot = 0; slot < slots_per_node_; ++slot) {
      plan.slots.push_back(node.experts[slot % slots_per_rank_ % node.experts.size()]);
    }
    plan.heaviest = std::max(plan.heaviest, node.mean);
    return true;
  }

  // The heaviest rank under the greedy method, which may put an expert twice on a rank.
  double greedy_heaviest(const Homes& homes) const {
    double heaviest = 0;
    for (int index = 0; index < num_nodes_; ++index) {
      const std::vector<double> loads = node_of(homes, index).loads;
      std::vector<int> counts(loads.size(), 1);
      add_replicas(loads, slots_per_node_, slots_per_node_, counts);
      std::vector<double> shares;
      for (size_t i = 0; i < loads.size(); ++i) shares.insert(shares.end(), counts[i], loads[i] / counts[i]);
      heaviest = std::max(heaviest, largest(sums_of(shares, pack_greedily(shares, ranks_per_node_), ranks_per_node_)));
    }
    return heaviest;
  }

  // Whether every node's mean is within `limit`.
  bool fits(const Homes& homes, double limit) const {
    return largest(sums_of(group_loads_, homes, num_nodes_)) <= limit * ranks_per_node_ * kRounded;
  }

  Plan pack_nodes(const Homes& homes, double to_beat) const {
    Plan plan{homes};
    for (int index = 0; index < num_nodes_; ++index) {
      const Node node = node_of(homes, index);
      if (append_if_all_fit(node, plan)) continue;
      Packing packing(node.loads, ranks_per_node_, std::vector<int>(slots_per_node_, kEmpty));
      packing.minimize(node.mean * (1 + kNearEnough), work_);
      if (packing.heaviest() > to_beat && node.mean <= to_beat) packing.lower_to(to_beat, kExtraWork * work_);
      append(node, packing, plan);
    }
    return plan;
  }

  // Makes the swap of two groups that relieves the heaviest node most, if there is one.
  bool swap_groups(Homes& homes) const {
    const std::vector<double> sums = sums_of(group_loads_, homes, num_nodes_);
    const int heavy = std::max_element(sums.begin(), sums.end()) - sums.begin(), num_groups = homes.size();
    const int stride = 1 + num_groups / num_nodes_ / 64;
    double least = sums[heavy] * (1 - kNearEnough);
    std::optional<std::pair<int, int>> best;
    for (int group = 0, seen = 0; group < num_groups; ++group) {
      if (homes[group] != heavy || seen++ % stride) continue;
      for (int other = 0; other < num_groups; ++other) {
        const double shift = group_loads_[group] - group_loads_[other];
        const double after = std::max(sums[heavy] - shift, sums[homes[other]] + shift);
        if (after < least) least = after, best = {group, other};
      }
    }
    if (best) std::swap(homes[best->first], homes[best->second]);
    return best.has_value();
  }

  Plan plan_afresh() const {
    const Homes greedy = pack_greedily(group_loads_, num_nodes_);
    const double to_beat = greedy_heaviest(greedy);
    Homes homes = greedy;
    for (int count = 0; count < kMostGroupSwaps && swap_groups(homes); ++count) continue;
    Plan plan = pack_nodes(homes, to_beat);
    // Lighter nodes may still divide worse among their ranks. So try the greedy homes, then some one swap away.
    std::minstd_rand random;
    std::set<Homes> tried = {homes};
    homes = greedy;
    for (int count = 0; count < 4 * kMostHomes && tried.size() < kMostHomes && plan.heaviest > to_beat * kRounded;
         ++count) {
      if (fits(homes, to_beat) && tried.insert(homes).second) {
        if (Plan other = pack_nodes(homes, to_beat); other.heaviest < plan.heaviest) plan = other;
      }
      homes = greedy;
      const size_t group = random() % homes.size();
      std::swap(homes[group], homes[random() % homes.size()]);
    }
    return plan;
  }

  // [bin, node]: how many of the node's slots hold experts of the groups in that bin.
  std::vector<double> overlaps_of(const std::vector<int>& current, const std::vector<int>& bins, int num_bins) const {
    std::vector<double> overlaps(size_t(num_bins) * num_nodes_);
    for (size_t slot = 0; slot < current.size(); ++slot) {
      if (current[slot] != kEmpty)
        ++overlaps[size_t(bins[current[slot] / group_size_]) * num_nodes_ + slot / slots_per_node_];
    }
    return overlaps;
  }

  // Brings each node within `limit`. A node that has the same experts in `fresh` can always fall back on that.
  std::optional<Plan> repair_nodes(const Homes& homes, const std::vector<int>& current, const Plan& fresh,
                                   double limit) const {
    if (!fits(homes, limit)) return {};
    Plan plan{homes};
    for (int index = 0; index < num_nodes_; ++index) {
      const Node node = node_of(homes, index);
      if (append_if_all_fit(node, plan)) continue;
      Packing packing(node.loads, ranks_per_node_, slots_of(node, current, index));
      if (!packing.reach(limit, kRepairWork * work_)) {
        const std::vector<int> slots = slots_of(node, fresh.slots, fresh.homes[node.experts[0] / group_size_]);
        if (std::count(slots.begin(), slots.end(), kEmpty)) return {};
        packing.adopt(slots);
      }
      packing.take_back(limit, work_);
      append(node, packing, plan);
    }
    return plan;
  }

  // Groups stay where they are if they can, as moving one moves all its experts.
  Plan plan_from(const std::vector<int>& current, const Plan& fresh, double limit) const {
    std::vector<int> groups(group_loads_.size());
    std::iota(groups.begin(), groups.end(), 0);
    Homes homes = match(overlaps_of(current, groups, groups.size()), num_nodes_);
    for (int count = 0; count < kMostGroupSwaps; ++count) {
      if (const auto plan = repair_nodes(homes, current, fresh, limit)) return *plan;
      if (!swap_groups(homes)) break;
    }
    const std::vector<int> nodes = match(overlaps_of(current, fresh.homes, num_nodes_), num_nodes_);
    for (size_t group = 0; group < homes.size(); ++group) homes[group] = nodes[fresh.homes[group]];
    return repair_nodes(homes, current, fresh, limit).value_or(fresh);
  }

  // Reorders each rank's slots, so that an expert that stays on the rank stays in its slot.
  std::vector<int> keep_places(const std::vector<int>& current, const std::vector<int>& planned) const {
    std::vector<int> slots(planned.size(), kEmpty), unplaced(loads_.size());
    for (size_t first = 0; first < slots.size(); first += slots_per_rank_) {
      const size_t end = first + slots_per_rank_;
      for (size_t slot = first; slot < end; ++slot) ++unplaced[planned[slot]];
      for (size_t slot = first; slot < end; ++slot) {
        if (current[slot] != kEmpty && unplaced[current[slot]]) --unplaced[slots[slot] = current[slot]];
      }
      for (size_t slot = first, next = first; slot < end; ++slot) {
        if (slots[slot] != kEmpty) continue;
        while (!unplaced[planned[next]]) ++next;
        --unplaced[slots[slot] = planned[next]];
      }
    }
    return slots;
  }

  const int num_nodes_, ranks_per_node_, slots_per_node_, slots_per_rank_, group_size_;
  const Word work_;  // for each node
  std::vector<double> loads_, group_loads_;
};

}  // namespace

void plan_layer(const Topology& topology, const double* loads, const Word* current, double tolerance, Word* slots) {
  const std::vector<int> plan = LayerPlanner(topology, loads).plan(current, tolerance);
  std::copy(plan.begin(), plan.end(), slots);
}

}  // namespace deep_ep
