// Plans where one layer's experts go: groups onto nodes, then replicas onto each node's ranks.
#pragma once

#include "contract.h"

namespace deep_ep {

struct Topology {
  Word num_experts, num_slots, num_groups, num_nodes, num_ranks;
};

// Fills `slots` [num_slots] from `loads` [num_experts]. With `current` [num_slots], it changes as little as it can,
// and the heaviest rank may be heavier than a fresh plan's by the share `tolerance`.
void plan_layer(const Topology& topology, const double* loads, const Word* current, double tolerance, Word* slots);

}  // namespace deep_ep
