#include "ops/ring.h"
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

namespace shardwright {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

class Ring {
 public:
  explicit Ring(const Call& call)
      : call_(call),
        queries_(layoutOf(call.tensor("query"))),
        keys_(layoutOf(call.tensor("key"))),
        axes_(keys_->axesAlong(kSequence)) {
    for (IValue& value : call_.args) mapTensors(value, pieceOf);
    for (const int a : axes_) steps_ *= keys_->mesh().axes[a].size;
  }

  Stack forward() const {
    const Tensor query = call_.tensor("query");
    const Tensor output = widened(at::zeros_like(query));
    Tensor total = at::full(query.sizes().slice(0, 3), kHidden, output.options());
    for (int step = 0; step < steps_; ++step) {
      const std::optional<Call> block = blockAt(step);
      if (!block) continue;
      const Stack results = block->run();
      Tensor own = results[1].toTensor();
      // The kernel reports 0 for a row that sees no key.
      if (block->given("attn_mask"))
        own = own.masked_fill(block->tensor("attn_mask").eq(kHidden).all(-1), kHidden);
      const Tensor share = own.sub(total).sigmoid_().masked_fill_(own.eq(kHidden), 0);
      output.lerp_(widened(results[0].toTensor()), share.unsqueeze(-1));
      total = total.logaddexp(own);
    }
    return {output.to(query.dtype()), total.masked_fill_(total.eq(kHidden), 0)};
  }

  // With the global log-sum-exp, each block's gradients are its exact share of the whole's.
  Stack backward() const {
    const std::array names{"query", "key", "value"};
    std::array<Tensor, 3> sums;
    for (size_t k = 0; k < 3; ++k) sums[k] = widened(at::zeros_like(call_.tensor(names[k])));
    for (int step = 0; step < steps_; ++step) {
      const std::optional<Call> block = blockAt(step);
      const Stack parts = block ? block->run() : Stack();
      if (block) sums[0].add_(parts[0].toTensor());
      for (size_t k = 1; k < 3; ++k) {
        const Tensor part = block ? parts[k].toTensor() : visitor(call_.tensor(names[k]), step).zero_();
        // Whole keys stay at home, and those that were not needed are the last ones.
        const Tensor home = sendHome(part, *keys_, kSequence, needs(step));
        sums[k].narrow(kSequence, 0, home.size(kSequence)).add_(home);
      }
    }
    const auto dtype = call_.tensor("query").dtype();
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
      const IndexSet theirs = keys_->indices(kSequence, source);
      return end == 0 || call_.flag("is_causal") ? theirs & IndexSet(Range{0, end}) : theirs;
    };
  }

  Tensor visitor(const Tensor& like, int step) const {
    Shape shape = like.sizes().vec();
    shape[kSequence] = needs(step)(keys_->mesh().here()).size();
    return like.new_empty(shape);
  }

  // Takes part in the step's exchange even when this rank has nothing to compute.
  std::optional<Call> blockAt(int step) const {
    const IndexSet rows = queries_->indices(kSequence), columns = needs(step)(keys_->mesh().here());
    Call block = call_;
    for (const char* name : {"key", "value"}) {
      const Tensor own = call_.tensor(name), visiting = visitor(own, step);
      if (axes_.empty()) visiting.copy_(own.narrow(kSequence, 0, columns.size()));
      fetch(own, *keys_, kSequence, needs(step), visiting);
      block[name] = visiting;
    }
    const Tensor query = call_.tensor("query");
    if (query.numel() == 0 || columns.empty()) return std::nullopt;
    Tensor mask = call_.tensor("attn_mask");
    if (mask.defined() && mask.size(-1) > 1)
      mask = mask.index_select(-1, indexTensor(columns, mask.device()));
    const bool causal = call_.flag("is_causal"), diagonal = rows == columns && !mask.defined();
    if (causal && !diagonal && columns.hull().end - 1 > rows.hull().begin) {
      const Tensor future =
          indexTensor(columns, query.device()).gt(indexTensor(rows, query.device()).unsqueeze(1));
      mask = at::where(future, kHidden, mask.defined() ? mask : query.new_zeros({}));
    }
    return block.with("attn_mask", mask.defined() ? IValue(mask) : IValue())
        .with("is_causal", causal && diagonal);
  }

  Call call_;
  LayoutPtr queries_, keys_;
  std::vector<int> axes_;
  int steps_ = 1;
};

}  // namespace

Stack attendInRing(const Call& call) {
  const Tensor query = call.tensor("query");
  const LayoutPtr queries = layoutOf(query);
  if (!call.given("grad_out")) {
    const Stack pieces = Ring(call).forward();
    return {wrap(pieces[0].toTensor(), queries, query.strides()),
            wrap(pieces[1].toTensor(), queries->remapped(query.sizes().slice(0, 3).vec(), span(0, 3)))};
  }
  LayoutPtr keys = layoutOf(call.tensor("key"));
  for (const int a : queries->axesAlong(kSequence))
    if ((*keys)[a].isWhole()) keys = keys->with(a, Placement::pending());
  const Stack pieces = Ring(call).backward();
  return {wrap(pieces[0].toTensor(), queries, query.strides()),
          wrap(pieces[1].toTensor(), keys, call.tensor("key").strides()),
          wrap(pieces[2].toTensor(), keys, call.tensor("value").strides())};
}

}  // namespace shardwright
