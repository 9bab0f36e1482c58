// From the ids of experts to those of their replicas, and the binding of that and of the planner.
#include <optional>
#include <tuple>

#include "binding.h"
#include "planner.h"
#include "router.h"

namespace deep_ep {
namespace {

// `PlaceArgs` of deep_ep_py/kernels/placement.py, which says what each field means.
struct PlaceArgs {
  Word num_tokens, num_topk;
  const void* topk_idx;
  Word id_bytes;
  int32_t *placed, *saved;
  Word num_experts;
  const int32_t *starts, *replicas;
  const Word* mask;
  Word rank;
};

using Refusal = std::optional<std::tuple<Word, Word, Word>>;  // the fault, the token and the id

// The id of the replica whose turn it is, among those that are not masked.
int32_t choose_replica(const PlaceArgs& args, Word expert, int32_t& num_earlier) {
  const int32_t *begin = args.replicas + 2 * args.starts[expert], *end = args.replicas + 2 * args.starts[expert + 1];
  const auto is_live = [&](const int32_t* replica) { return !args.mask[replica[1]]; };
  uint32_t num_live = 0;
  for (const int32_t* replica = begin; replica < end; replica += 2) num_live += is_live(replica);
  if (num_live == 0) return -1;
  uint32_t turn = num_live == 1 ? 0 : uint32_t(args.rank + expert + num_earlier++) % num_live;
  while (!is_live(begin) || turn--) begin += 2;
  return *begin;
}

Refusal place_ids(const PlaceArgs& args) {
  struct Seen {
    int32_t token = -1, replica = -1, count = 0;
  };
  std::vector<Seen> experts(args.num_experts);
  for (Word token = 0, at = 0; token < args.num_tokens; ++token) {
    for (Word k = 0; k < args.num_topk; ++k, ++at) {
      const Word id = read_id(args.topk_idx, args.id_bytes, at);
      if (id < -1 || id >= args.num_experts) return {{kBadId, token, id}};
      if (id >= 0 && std::exchange(experts[id].token, token) != token) {
        experts[id].replica = choose_replica(args, id, experts[id].count);
      }
      args.saved[2 * at] = id;
      args.placed[at] = args.saved[2 * at + 1] = id < 0 ? -1 : experts[id].replica;
    }
  }
  return {};
}

Refusal place_ids_again(const PlaceArgs& args) {
  for (Word token = 0, at = 0; token < args.num_tokens; ++token) {
    const int32_t* pairs = args.saved + 2 * token * args.num_topk;
    for (Word k = 0; k < args.num_topk; ++k, ++at) {
      const Word id = read_id(args.topk_idx, args.id_bytes, at);
      Word column = pairs[2 * k] == id ? k : 0;
      while (column < args.num_topk && pairs[2 * column] != id) ++column;
      if (id != -1 && column == args.num_topk) return {{kNotDispatched, token, id}};
      args.placed[at] = id == -1 ? -1 : pairs[2 * column + 1];
    }
  }
  return {};
}

}  // namespace

void bind_placement(py::module_& module) {
  module.def("place_ids", [](const py::tuple& words) { return place_ids(from_words<PlaceArgs>(words)); });
  module.def("place_ids_again", [](const py::tuple& words) { return place_ids_again(from_words<PlaceArgs>(words)); });
  module.def("plan_layer",
             [](const py::tuple& words, uintptr_t loads, uintptr_t current, double tolerance, uintptr_t slots) {
               const auto topology = from_words<Topology>(words);
               py::gil_scoped_release release;
               plan_layer(topology, reinterpret_cast<const double*>(loads), reinterpret_cast<const Word*>(current),
                          tolerance, reinterpret_cast<Word*>(slots));
             });
}

}  // namespace deep_ep
