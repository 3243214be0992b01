// When the kernel may be believed. It copies choices that PyTorch does not promise to keep, so it stands in
// for a whole draw only after it has matched one, in a comparison that a wrong kernel would have lost.
#include "ops/random/philox.h"

#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <random>
#include <set>

#include "ops/random/philox_plan.h"

namespace shardwright::philox {
namespace {

using Key = std::vector<int64_t>;

// A comparison stalls the stream, so a job whose shapes or numbers keep changing must run out of them.
constexpr size_t kMaxKinds = 1024;
constexpr int kMaxChecks = 32;
// A comparison counts if this many neighbours differ, and a lane if it has one part in kLaneShare of the
// piece. A wrong lane then shows in dozens of places.
constexpr int64_t kMinChanges = 2048, kLaneShare = 64;

struct Evidence {
  /// Vouches for every draw of more than one round.
  bool broad = false;
  /// Each vouches for the same elements of a tensor of the same size.
  std::set<Key> places;
  int broadChecks = 0, narrowChecks = 0;
};

struct Checks {
  std::mutex mutex;
  std::map<c10::DeviceType, Engine*> engines;
  std::map<Key, Evidence> byKind;
  std::set<Key> refusedFamilies;
};

Checks& checks() {
  static auto* const all = new Checks;
  return *all;
}

// One mismatch condemns all of these.
Key familyOf(const Request& request, const DrawPlan& plan) {
  return {static_cast<int64_t>(request.options.device().type()), static_cast<int64_t>(request.op),
          static_cast<int64_t>(request.options.dtype().toScalarType()), plan.launch.grid.widthLog};
}

// The numbers belong here since normal_(0, 1) cannot show how a scale is rounded. It follows that numbers
// which PyTorch rejects are never vouched for, and so always reach it.
Key kindOf(const Request& request, const DrawPlan& plan) {
  Key key = familyOf(request, plan);
  Key longDims;
  std::ranges::copy_if(plan.order, std::back_inserter(longDims),
                       [&](int64_t d) { return request.sizes[d] > 1; });
  key.insert(key.end(), {request.options.device().index(), plan.launch.grid.threads,
                         std::bit_cast<int64_t>(request.first), std::bit_cast<int64_t>(request.second),
                         std::ranges::is_sorted(longDims), plan.segments.size() > 1});
  if (request.op == Op::Dropout)
    for (const uint64_t n : {plan.numel, request.storageOffset}) key.push_back(std::countr_zero(n | 8));
  return key;
}

Key placesOf(const DrawPlan& plan) {
  Key key{plan.numel};
  for (const Block& block : plan.blocks) {
    key.insert(key.end(), {block.position, block.dims});
    for (int d = 0; d < block.dims; ++d) key.insert(key.end(), {block.sizes[d], block.steps[d]});
  }
  return key;
}

// How many elements a thread takes in one round.
uint32_t lanesOf(Grid grid) { return grid.widthLog == 0 ? 4 : 1U << grid.widthLog; }
int64_t roundOf(Grid grid) { return int64_t{grid.threads} * lanesOf(grid); }

// Whether, judged by a sample, the piece has a fair share of every lane after the grid's first round.
bool probesEveryLane(const DrawPlan& plan) {
  constexpr int64_t kSamples = 1024;
  const Grid grid = plan.launch.grid;
  int64_t items = 0, seen = 0;
  for (const Block& block : plan.blocks) items += itemsOf(block);
  std::array<int64_t, 8> hits{};
  std::minstd_rand pick(items);
  for (const Block& block : plan.blocks) {
    for (int64_t n = ceilDiv(kSamples * itemsOf(block), items); n > 0; --n) {
      const Item item = itemAt(block, pick() % itemsOf(block));
      for (uint32_t k = 0; k < item.length; ++k, ++seen) {
        const uint32_t position = item.position + k * block.steps[0];
        if (position >= roundOf(grid))
          ++hits[grid.widthLog == 0 ? sourceOf(grid, position).lane : position % lanesOf(grid)];
      }
    }
  }
  return std::all_of(hits.begin(), hits.begin() + lanesOf(grid),
                     [&](int64_t n) { return n * kLaneShare > seen; });
}

// In the order of memory. As integers, a NaN equals itself and the two zeros differ.
at::Tensor bitsOf(const at::Tensor& piece, const DrawPlan& plan) {
  const at::Tensor flat = piece.permute(plan.order).contiguous().view(-1);
  return flat.view(flat.itemsize() == 4 ? at::kInt : flat.itemsize() == 2 ? at::kShort : at::kByte);
}

bool varies(const at::Tensor& piece, const DrawPlan& plan) {
  const at::Tensor flat = piece.permute(plan.order).contiguous().view(-1);
  return flat.slice(0, 1).ne(flat.slice(0, 0, -1)).count_nonzero().item<int64_t>() >= kMinChanges;
}

enum class Way : uint8_t { Whole, Piece, NarrowCheck, BroadCheck };

Way wayFor(const Request& request, const DrawPlan& plan) {
  Checks& all = checks();
  const Key kind = kindOf(request, plan);
  const std::lock_guard lock(all.mutex);
  if (all.refusedFamilies.contains(familyOf(request, plan))) return Way::Whole;
  if (all.byKind.size() >= kMaxKinds && !all.byKind.contains(kind)) return Way::Whole;
  Evidence& evidence = all.byKind[kind];
  const bool large = plan.numel > roundOf(plan.launch.grid);
  if ((large && evidence.broad) || evidence.places.contains(placesOf(plan))) return Way::Piece;
  if (c10::multiply_integers(plan.sizes) <= kMinChanges) return Way::Whole;
  const bool broad = large && probesEveryLane(plan);
  int& made = broad ? evidence.broadChecks : evidence.narrowChecks;
  if (made == kMaxChecks) return Way::Whole;
  ++made;
  return broad ? Way::BroadCheck : Way::NarrowCheck;
}

// Returns the seed and the offset, which then moves on.
std::pair<uint64_t, uint64_t> reserve(at::Generator generator, int64_t words) {
  const std::lock_guard lock(generator.mutex());
  const uint64_t offset = generator.get_offset();
  if (words > 0) generator.set_offset(offset + words);
  return {generator.current_seed(), offset};
}

}  // namespace

Pieces draw(const Request& request, const std::function<Pieces()>& fromWhole) {
  const at::Device device = request.options.device();
  Engine* engine = engineFor(device.type());
  const std::optional<DrawPlan> plan =
      engine == nullptr ? std::nullopt : planOf(request, engine->threads(device));
  const Way way = plan ? wayFor(request, *plan) : Way::Whole;
  if (way == Way::Whole) return fromWhole();
  const auto [seed, offset] = reserve(request.generator, way == Way::Piece ? plan->advance : 0);
  if (way == Way::Piece) return carryOut(*plan, request, *engine, seed, offset);

  Pieces wanted = fromWhole();
  const bool inStep = reserve(request.generator, 0).second == offset + plan->advance;
  const auto bits = [&](const at::Tensor& piece) { return bitsOf(piece, *plan); };
  const bool same = inStep && std::ranges::equal(carryOut(*plan, request, *engine, seed, offset), wanted,
                                                 &at::Tensor::equal, bits, bits);
  const bool telling =
      same && std::ranges::all_of(wanted, [&](const at::Tensor& t) { return varies(t, *plan); });
  if (!same) {
    TORCH_WARN(
        "[shardwright] the kernel that draws a piece of a random ", request.options.dtype(),
        " tensor disagrees with this PyTorch, so such tensors are drawn whole. Their values are right.");
  }

  Checks& all = checks();
  const std::lock_guard lock(all.mutex);
  if (!same) all.refusedFamilies.insert(familyOf(request, *plan));
  if (telling) {
    Evidence& evidence = all.byKind[kindOf(request, *plan)];
    evidence.broad |= way == Way::BroadCheck;
    evidence.places.insert(placesOf(*plan));
  }
  return wanted;
}

void setEngine(c10::DeviceType device, Engine* engine) {
  Checks& all = checks();
  const std::lock_guard lock(all.mutex);
  all.engines[device] = engine;
  all.byKind.clear();
  all.refusedFamilies.clear();
}

Engine* engineFor(c10::DeviceType device) {
  Checks& all = checks();
  const std::lock_guard lock(all.mutex);
  return all.engines[device];
}

}  // namespace shardwright::philox
