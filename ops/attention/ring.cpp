// Ring attention, on whichever fused kernel was called. While one piece of the keys is in use, the next
// travels.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>

#include "ops/attention/attention.h"
#include "plugin/comm/in_flight.h"
#include "plugin/tensor/dry_run.h"

namespace shardwright {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();
// A row whose mask is below this everywhere has lost its scores to rounding.
constexpr double kOverwhelming = -1e30;
// Efficient attention pads its log-sum-exp to whole blocks of so many queries.
constexpr int64_t kQueryBlock = 32;
// Routing a ring takes time quadratic in its ranks. So the dry run of a longer one lets all keys visit in one
// step, which moves the same bytes. So does a virtual mesh, whose log people read, for a far longer one.
constexpr int kMostDrySteps = 4, kMostVirtualSteps = 64;

// The log-sum-exp is [batch, head, query] here. These two go between that and the kernel's own form.
Tensor fromKernelsForm(const Tensor& totals, int64_t queries) {
  return totals.dim() == 4                  ? totals.squeeze(3)
         : totals.size(kSequence) > queries ? totals.narrow(kSequence, 0, queries)
                                            : totals;
}

// cuDNN gets a copy, since a tile's rows may start at an address that is not aligned.
Tensor inKernelsForm(const Tensor& totals, const c10::OperatorHandle& op) {
  if (isAttentionKernel(op, "cudnn")) return totals.unsqueeze(3).clone(at::MemoryFormat::Contiguous);
  const int64_t padding =
      isAttentionKernel(op, "efficient") ? floorMod(-totals.size(kSequence), kQueryBlock) : 0;
  return padding > 0 ? at::constant_pad_nd(totals, {0, padding}, -kHidden) : totals.contiguous();
}

// As the kernel itself leaves its result.
Shape orderOfResult(const Call& call) {
  return (isAttentionKernel(call.op, "efficient") ? at::IntArrayRef(kSequenceFirst)
                                                  : call.tensor("query").strides())
      .vec();
}

const char* maskName(const Call& call) { return call.given("attn_mask") ? "attn_mask" : "attn_bias"; }

// The rows whose scores are all minus infinity without a mask. The kernels give them zeros (times the
// values), and a log-sum-exp of plus infinity on a GPU, and of 0 on the CPU. Keys of zeros may give that too,
// but are finite.
Tensor scoresVanish(const Call& call, const Tensor& output, const Tensor& total) {
  if (!total.is_cpu()) return total.eq(-kHidden);
  const Tensor infinite =
      call.tensor("key").sum({kSequence, kFeature}, false, output.scalar_type()).isfinite().logical_not_();
  const int64_t shares = total.size(kHead) / infinite.size(kHead);
  return total.eq(0)
      .logical_and_(output.abs().gt(0).any(kFeature).logical_not_())
      .logical_and_(infinite.repeat_interleave(shares, kHead).unsqueeze(2));
}

// One call of the kernel, in positions of this rank's queries and of the visiting keys.
struct Tile {
  Range rows, columns;
  bool causal;
};

// Covers what is visible with full tiles and causal squares, which every kernel takes without a mask.
std::vector<Tile> tilesOf(const IndexSet& rows, const IndexSet& columns, bool causal) {
  if (rows.empty() || columns.empty()) return {};
  if (!causal || rows == columns || columns.hull().end <= rows.hull().begin + 1)
    return {{{0, rows.size()}, {0, columns.size()}, causal && rows == columns}};
  std::vector<Tile> tiles;
  const auto add = [&](Range run, bool onDiagonal) {
    if (run.size() == 0) return;
    const int64_t row = rows.countBelow(run.begin), earlier = columns.countBelow(run.begin);
    if (earlier > 0) tiles.push_back({{row, row + run.size()}, {0, earlier}, false});
    if (onDiagonal) tiles.push_back({{row, row + run.size()}, {earlier, earlier + run.size()}, true});
  };
  for (const Range& range : rows.ranges()) {
    int64_t done = range.begin;
    const IndexSet shared = IndexSet(range) & columns;
    for (const Range& both : shared.ranges()) {
      add({done, both.begin}, false);
      add(both, true);
      done = both.end;
    }
    add({done, range.end}, false);
  }
  return tiles;
}

Tensor along(const Tensor& tensor, Range range) {
  return tensor.narrow(kSequence, range.begin, range.size());
}

class Ring {
 public:
  explicit Ring(const Call& call)
      : call_(call),
        queries_(layoutOf(call.tensor("query"))),
        keys_(layoutOf(call.tensor("key"))),
        axes_(keys_->axesAlong(kSequence)) {
    for (IValue& value : call_.args)
      mapTensors(value, [](const Tensor& t) { return isSharded(t) ? pieceOf(t) : t; });
    if (call_.given("compute_log_sumexp")) call_["compute_log_sumexp"] = true;
    for (const int a : axes_) steps_ *= keys_->mesh().axes[a].size;
    merged_ = DryRun::open() != nullptr ? steps_ > kMostDrySteps
                                        : isVirtual(keys_->mesh()) && steps_ > kMostVirtualSteps;
    if (merged_) steps_ = 2;
  }

  /// The kernel's results, of which the first two are for all the keys.
  Stack forward() const {
    const Tensor query = call_.tensor("query");
    const Shape shape = sizesWith(query.sizes(), kFeature, call_.tensor("value").size(kFeature));
    const auto wide = query.options().dtype(at::toOpMathType(query.scalar_type()));
    const Tensor output = emptyInOrder(shape, orderOfResult(call_), wide).zero_();
    const Tensor total = at::full(query.sizes().slice(0, 3), kHidden, wide);
    Stack results;
    visit([&](int, const Call& visited, const IndexSet& columns) {
      for (const Tile& tile : tilesAt(columns)) {
        const Call call = onTile(visited, tile, columns);
        const Stack ofTile = isTooThinForKernel(call) ? attendByFormula(call) : results = call.run();
        Tensor part = widened(ofTile[0].toTensor()),
               own = fromKernelsForm(ofTile[1].toTensor(), tile.rows.size());
        // The kernels disagree on what to report for a row that sees no key.
        if (const Tensor mask = call.tensor(maskName(call)); mask.defined()) {
          const Tensor peak = widened(mask.amax(-1));
          own = at::where(peak.lt(kOverwhelming), peak, own);
          part = part.masked_fill(peak.eq(kHidden).unsqueeze(-1), 0);
        }
        own = own.masked_fill(scoresVanish(call, part, own), kHidden);
        const Tensor before = along(total, tile.rows);
        const Tensor share = own.sub(before).sigmoid_().masked_fill_(own.eq(kHidden), 0);
        // Unlike lerp_, this keeps an infinite value.
        along(output, tile.rows).mul_(1 - share.unsqueeze(-1)).addcmul_(part, share.unsqueeze(-1));
        before.copy_(before.logaddexp(own));
      }
    });
    // A rank that has no tile still needs the form of the further results.
    if (results.empty()) results = onZeros(call_, kMaskRowUnit).run();
    results[0] = output.to(query.dtype());
    results[1] = total.masked_fill_(total.eq(kHidden), 0);
    return results;
  }

  // With the global log-sum-exp, each tile's gradients are its exact share of the whole's.
  std::array<Tensor, 3> backward() const {
    std::array<Tensor, 3> sums{call_.tensor("query"), call_.tensor("key"), call_.tensor("value")};
    const at::ScalarType dtype = sums[0].scalar_type();
    for (Tensor& sum : sums) sum = at::zeros_like(sum, at::toOpMathType(dtype));
    std::array<InFlight, 2> leaving;
    visit([&](int step, const Call& visited, const IndexSet& columns) {
      std::array<Tensor, 2> ofVisitors;
      for (const Tile& tile : tilesAt(columns)) {
        const Call call = onTile(visited, tile, columns);
        const Stack parts = isTooThinForKernel(call) ? attendByFormula(call) : call.run();
        along(sums[0], tile.rows).add_(parts[0].toTensor());
        for (size_t k = 0; k < 2; ++k) {
          if (!ofVisitors[k].defined() && tile.columns.size() == columns.size()) {
            ofVisitors[k] = parts[k + 1].toTensor();
            continue;
          }
          if (!ofVisitors[k].defined()) ofVisitors[k] = at::zeros_like(visited.tensor(kLikeKey[k]));
          along(ofVisitors[k], tile.columns).add_(parts[k + 1].toTensor());
        }
      }
      for (size_t k = 0; k < 2; ++k) {
        leaving[k].wait();
        leaving[k].start([&] {
          const Tensor part =
              ofVisitors[k].defined() ? ofVisitors[k] : at::zeros_like(visited.tensor(kLikeKey[k]));
          const Tensor home = sendHome(part, *keys_, kSequence, needs(step));
          if (home.is_meta()) return;
          // Whole keys stay at home, and those that were not needed are the last ones.
          Deferral::then([sum = sums[k + 1], home] { along(sum, {0, home.size(kSequence)}).add_(home); });
        });
      }
    });
    for (InFlight& flight : leaving) flight.wait();
    return {sums[0].to(dtype), sums[1].to(dtype), sums[2].to(dtype)};
  }

 private:
  // The keys of the rank `step` places back, without those that lie after all of this rank's queries.
  Needs needs(int step) const {
    return [this, step](const Coordinates& at) {
      Coordinates source = at;
      int rest = step;
      for (const int a : axes_) {
        const int size = keys_->mesh().axes[a].size;
        source[a] = (at[a] + size - rest % size) % size;
        rest /= size;
      }
      const int64_t end = queries_->indices(kSequence, at).hull().end;
      const IndexSet theirs = merged_ && step > 0 ? IndexSet(Range{0, keys_->shape()[kSequence]})
                                                  : keys_->indices(kSequence, source);
      return end == 0 || call_.flag("is_causal") ? theirs & IndexSet(Range{0, end}) : theirs;
    };
  }

  // Calls `use` with each step's keys and values in the call. A rank with nothing to compute still sends its
  // own.
  void visit(c10::function_ref<void(int, const Call&, const IndexSet&)> use) const {
    const Coordinates here = keys_->mesh().here();
    Call visited = call_, next = call_;
    // This rank's own come first, and it needs the first so many of them.
    for (const char* name : kLikeKey) visited[name] = along(call_.tensor(name), {0, needs(0)(here).size()});
    for (int step = 0; step < steps_; ++step) {
      std::array<InFlight, 2> arriving;
      for (size_t k = 0; k < 2 && step + 1 < steps_; ++k) {
        const Tensor own = call_.tensor(kLikeKey[k]);
        const Shape shape = sizesWith(own.sizes(), kSequence, needs(step + 1)(here).size());
        const Tensor visitor = emptyInOrder(shape, own.strides(), own.options());
        arriving[k].start([&] { fetch(own, *keys_, kSequence, needs(step + 1), visitor); });
        next[kLikeKey[k]] = visitor;
      }
      use(step, visited, needs(step)(here));
      for (InFlight& flight : arriving) flight.wait();
      visited = next;
    }
  }

  std::vector<Tile> tilesAt(const IndexSet& columns) const {
    if (call_.tensor("query").numel() == 0 || call_.tensor("query").is_meta()) return {};
    return tilesOf(queries_->indices(kSequence), columns, call_.flag("is_causal"));
  }

  static Call onTile(Call call, const Tile& tile, const IndexSet& columns) {
    for (const char* name : kLikeQuery)
      if (call.given(name)) call[name] = along(call.tensor(name), tile.rows);
    for (const char* name : kLikeKey) call[name] = along(call.tensor(name), tile.columns);
    for (const char* name : kInRows)
      if (call.given(name)) call[name] = withDenseRows(call.tensor(name));
    if (call.given("logsumexp")) call["logsumexp"] = inKernelsForm(call.tensor("logsumexp"), call.op);
    // cuDNN keeps a plan for each shape and strides of the operands, and takes those of the result for
    // granted.
    if (call.given("out") && call.tensor("out").is_cuda() && !isAttentionKernel(call.op, "flash"))
      call["out"] = inOrder(call.tensor("out"), orderOfResult(call));
    if (call.given("max_q")) call = call.with("max_q", tile.rows.size()).with("max_k", tile.columns.size());
    if (Tensor mask = call.tensor(maskName(call)); mask.defined()) {
      if (mask.size(kSequence) > 1) mask = along(mask, tile.rows);
      const Box held = wholeBox(mask.sizes());
      Box wanted = held;
      if (mask.size(-1) > 1) wanted.back() = columns.at(IndexSet(tile.columns));
      mask = take(mask, held, wanted);
      call[maskName(call)] = call.given("attn_bias") ? withMasksRows(mask) : mask;
    }
    return call.with("is_causal", tile.causal);
  }

  Call call_;
  LayoutPtr queries_, keys_;
  std::vector<int> axes_;
  int steps_ = 1;
  bool merged_ = false;
};

// The queries' sequence must be split on every axis that splits the keys', and all else must lie as these two
// do.
Call linedUp(const Local& local, Dim sequence) {
  const Tensor query = local.tensor("query");
  std::vector<int> axes;
  Placements ofQueries = layoutOf(query)->placements();
  for (int a = 0; a < local.mesh.rank(); ++a) {
    if (local.factors[a].dim != sequence.factor) continue;
    axes.push_back(a);
    if (ofQueries[a].isWhole())
      ofQueries[a] =
          Placement::along(kSequence, cut(local.mesh, a, ofQueries, kSequence, query.size(kSequence)));
  }
  Call call = local;
  const auto place = [&](const char* name, const Placements& wanted) {
    if (!call.given(name)) return;
    Placements placements = layoutOf(call.tensor(name))->placements();
    for (const int a : axes) placements[a] = wanted[a];
    call[name] =
        laidOut(call.tensor(name), Layout::make(local.mesh, call.tensor(name).sizes().vec(), placements));
  };
  if (call.given("logsumexp"))
    call["logsumexp"] = fromKernelsForm(call.tensor("logsumexp"), query.size(kSequence));
  for (const char* name : kLikeQuery) place(name, ofQueries);
  place("value", layoutOf(local.tensor("key"))->placements());
  if (Tensor mask = call.tensor(maskName(call)); mask.defined()) {
    while (mask.dim() < query.dim()) mask = mask.unsqueeze(0);
    call[maskName(call)] = mask;
    if (mask.size(kSequence) > 1) place(maskName(call), ofQueries);
  }
  return call;
}

}  // namespace

Stack attendInRing(const Local& local, Dim sequence) {
  const Call call = linedUp(local, sequence);
  const Tensor query = call.tensor("query"), key = call.tensor("key"), value = call.tensor("value");
  const LayoutPtr queries = layoutOf(query);
  const auto& returns = call.op.schema().returns();
  const auto like = [](const LayoutPtr& layout, const Tensor& features) {
    return layout->remapped(sizesWith(layout->shape(), kFeature, features.size(kFeature)), span(0, 4));
  };
  if (call.given("out")) {
    LayoutPtr keys = layoutOf(key);
    for (const int a : queries->axesAlong(kSequence))
      if ((*keys)[a].isWhole()) keys = keys->with(a, Placement::pending());
    const auto pieces = Ring(call).backward();
    Stack results{wrap(pieces[0], queries, query.strides()), wrap(pieces[1], keys, key.strides()),
                  wrap(pieces[2], like(keys, value), value.strides())};
    results.resize(returns.size(), Tensor());
    return results;
  }
  Stack results = Ring(call).forward();
  results[0] = wrap(results[0].toTensor(), like(queries, value), orderOfResult(call));
  const Tensor totals =
      wrap(results[1].toTensor(), queries->remapped(query.sizes().slice(0, 3).vec(), span(0, 3)));
  if (!call.given("compute_log_sumexp") || call.flag("compute_log_sumexp")) {
    results[1] = inKernelsForm(totals, call.op);
  } else {
    results[1] = isAttentionKernel(call.op, "cudnn") ? Tensor() : totals.narrow(kSequence, 0, 0).clone();
  }
  for (size_t k = 2; k < returns.size(); ++k)
    if (returns[k].name().starts_with("max_"))
      results[k] = (returns[k].name() == "max_q" ? query : key).size(kSequence);
  return results;
}

}  // namespace shardwright
