// The grouped product of a mixture of experts. The host reads the groups' ends only where one axis splits
// both the tokens and the experts, since each token then goes to its expert.
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "ops/common/picks.h"
#include "plugin/comm/recording.h"
#include "plugin/comm/traffic.h"
#include "plugin/dispatch/invocation.h"
#include "plugin/tensor/dry_run.h"

namespace shardwright {
namespace {

// The kernel wants rows that start at multiples of 16 bytes, which an uneven piece need not have.
Tensor forGroupedKernel(const Tensor& matrices) {
  const bool overlaps = matrices.stride(-2) < matrices.size(-1) || matrices.stride(0) == 0;
  return withAlignedRows(overlaps ? matrices.clone(at::MemoryFormat::Contiguous) : matrices,
                         16 / matrices.element_size());
}

// The dim of tokens is cut anywhere, so it must be the outer one of `tokens`, and of `other` if that has it.
Tensor multiplyGroups(const Call& call, const Tensor& tokens, const Tensor& other, const Tensor& ends) {
  const bool perGroup = other.dim() == 2;
  const Tensor rows = forGroupedKernel(tokens);
  return call.with(0, perGroup ? rows.t() : rows)
      .with(1,
            !perGroup && other.stride(1) == 1 ? forGroupedKernel(other.mT()).mT() : forGroupedKernel(other))
      .with("offs", ends)
      .result();
}

// Each run of local groups multiplies its own tokens, which are first moved to the front. Other rows are
// zero.
Tensor multiplyOwnGroups(const Call& call, const IndexSet& groups, at::ScalarType dtype) {
  const Tensor other = call.tensor(1), ends = call.tensor("offs");
  const bool perGroup = other.dim() == 2;
  const Tensor tokens = perGroup ? call.tensor(0).t() : call.tensor(0);
  const int64_t count = tokens.size(0);
  if (tokens.numel() == 0 || other.numel() == 0 || groups.empty() || tokens.is_meta()) {
    const Shape shape =
        perGroup ? Shape{groups.size(), tokens.size(1), other.size(1)} : Shape{count, other.size(-1)};
    return at::zeros(shape, tokens.options().dtype(dtype));
  }
  if (groups.size() == ends.size(0)) return multiplyGroups(call, tokens, other, ends);

  const Tensor places = at::arange(count, ends.options());
  std::vector<Tensor> products;
  Tensor result = at::zeros({}, tokens.options().dtype(dtype));
  int64_t done = 0;
  for (const Range& run : groups.ranges()) {
    const Tensor first = run.begin > 0 ? ends[run.begin - 1] : ends.new_zeros({});
    const auto shifted = [&](const Tensor& rows, int sign) {
      return run.begin > 0 ? rows.index_select(0, places.add(first, sign).clamp_(0, count - 1)) : rows;
    };
    const Tensor product = multiplyGroups(call, shifted(tokens, 1),
                                          perGroup ? shifted(other, 1) : other.narrow(0, done, run.size()),
                                          ends.narrow(0, run.begin, run.size()).sub(first));
    done += run.size();
    if (perGroup) {
      products.push_back(product);
    } else {
      const Tensor inside = places.ge(first).logical_and_(places.lt(ends[run.end - 1]));
      result = at::where(inside.unsqueeze(1), shifted(product, -1), result);
    }
  }
  return !perGroup ? result : products.size() == 1 ? products[0] : at::cat(products);
}

// By axis, the split that puts each token with its expert. It is empty if the tokens stay where they are.
std::map<int, Split> tokensAtExperts(const Layout& experts, const Tensor& ends, int64_t tokens,
                                     at::ScalarType dtype, c10::function_ref<bool(int)> splitsTokens) {
  const Mesh& mesh = experts.mesh();
  std::vector<int> axes = experts.axesAlong(0);
  std::erase_if(axes, [&](int a) { return experts[a].stored || mesh.axes[a].size == 1; });
  std::map<int, Split> splits;
  // A rank whose experts get no token would not run the kernel, which refuses other dtypes.
  const bool isValid = ends.dtype() == at::kInt && (dtype == at::kFloat || at::isReducedFloatingType(dtype));
  if (axes.empty() || !isValid || !std::ranges::all_of(axes, splitsTokens) ||
      experts.shape()[0] != ends.numel() || tokens == 0 ||
      !(isVirtual(mesh) ? !isRecording() : canReadValues(mesh)))
    return splits;
  const Tensor known = isVirtual(mesh) ? Tensor() : onHost(ends);
  for (const int a : axes) {
    if (!known.defined()) {
      splits[a] = mixedSplit(tokens, mesh.axes[a].size);
      continue;
    }
    const Owners owners = ownersIn(experts[a].split);
    std::vector<Run> runs;
    int64_t done = 0;
    for (size_t g = 0; g < owners.size(); ++g) {
      const int64_t end = g + 1 == owners.size() ? tokens : std::clamp(numbersIn(known)[g], done, tokens);
      append(runs, {end - std::exchange(done, end), owners[g]});
    }
    splits[a] = Split(tokens, runs);
  }
  return splits;
}

bool isGroupedProduct(const Call& call) {
  const Tensor a = call.tensor(0), b = call.tensor(1), ends = call.tensor("offs");
  return a.dim() == 2 && (b.dim() == 2 || b.dim() == 3) && ends.defined() && ends.dim() == 1 &&
         !call.given("bias") && a.size(1) == b.size(-2) && a.dtype() == b.dtype() &&
         (b.dim() == 2 || b.size(0) == ends.size(0));
}

// Above autograd, which therefore saves the tokens at their experts, and brings their gradient home.
void sendTokensFirst(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  adoptOperator(op);
  Call call{op, torch::jit::pop(*stack, op.schema().arguments().size())};
  const Tensor rows = call.tensor(0), weights = call.tensor(1);
  if (isGroupedProduct(call) && weights.dim() == 3 && isSharded(rows) && isSharded(weights)) {
    const traffic::Cause cause("aten::_grouped_mm");
    const LayoutPtr now = valueOf(rows).layout(), experts = valueOf(weights).layout();
    const auto splitsRows = [&](int a) { return &now->mesh() == &experts->mesh() && (*now)[a].dim == 0; };
    LayoutPtr layout = now;
    for (const auto& [a, split] :
         tokensAtExperts(*experts, call.tensor("offs"), rows.size(0), rows.scalar_type(), splitsRows))
      layout = layout->with(a, Placement::along(0, split));
    if (layout != now) call[0] = moved(rows, layout->settled());
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kFirstUseKey), &call.args);
  stack->push_back(std::move(call.args[0]));
}

// Two forms: rows [T,K] by weights [G,K,N], where the weights never move; and their gradient, [K,T] by [T,N].
std::optional<Stack> groupedProduct(const Call& call) {
  const Tensor a = call.tensor(0), b = call.tensor(1);
  const bool perGroup = b.dim() == 2;
  if (!isGroupedProduct(call)) return std::nullopt;
  const Mesh& mesh = meshOf(call);
  Tensor ends = gathered(call.tensor("offs"));
  rememberLayout(b);
  const LayoutPtr ofA = pieceOn(a, mesh).layout, ofB = pieceOn(b, mesh).layout, hint = gradientHint(1);
  Placements toA(mesh.rank()), toB = toA, groups = toA, visited = toA, out = toA;
  const auto splitsTokens = [&](int axis) {
    return perGroup ? (*ofA)[axis].dim == 1 || (*ofB)[axis].dim == 0 : (*ofA)[axis].dim == 0;
  };
  const LayoutPtr experts = !perGroup                                             ? ofB
                            : hint && &hint->mesh() == &mesh && hint->dims() == 3 ? hint
                                                                                  : nullptr;
  const std::map<int, Split> sent =
      experts ? tokensAtExperts(*experts, call.tensor("offs"), a.size(perGroup ? 1 : 0), a.scalar_type(),
                                splitsTokens)
              : std::map<int, Split>();
  for (int axis = 0; axis < mesh.rank(); ++axis) {
    const Placement &left = (*ofA)[axis], &right = (*ofB)[axis];
    const Placement hinted = hint && &hint->mesh() == &mesh ? (*hint)[axis] : Placement{};
    if (sent.contains(axis)) {
      const Placement tokens = Placement::along(0, sent.at(axis));
      visited[axis] = (*experts)[axis];
      toA[axis] = Placement::along(perGroup ? 1 : 0, tokens.split);
      toB[axis] = perGroup ? tokens : right;
      out[axis] = perGroup ? hinted : tokens;
    } else if (perGroup && splitsTokens(axis) && (!hinted.isSplit() || hinted.stored) && left.dim != 0 &&
               right.dim != 1) {
      toB[axis] = Placement::along(0, left.dim == 1 ? left.split : right.split);
      toA[axis] = Placement::along(1, toB[axis].split);
      out[axis] = Placement::pending();
    } else if (perGroup && sent.empty() && hinted.dim == 0 && hinted.split.size() == ends.size(0)) {
      groups[axis] = out[axis] = hinted;
    } else if (right.dim == b.dim() - 1 && !right.stored) {
      toB[axis] = right;
      out[axis] = Placement::along(perGroup ? 2 : 1, right.split);
    } else if (!perGroup && right.isSplit() && !right.stored) {
      toB[axis] = right;
      (right.dim == 0 ? groups : toA)[axis] = right;
      out[axis] = Placement::pending();
    } else if (left.dim == 0) {
      toA[axis] = left;
      out[axis] = Placement::along(perGroup ? 1 : 0, left.split);
    }
  }
  const LayoutPtr ofTokens = Layout::make(mesh, ofA->shape(), toA);
  // A group ends, in a piece, after those of its tokens that come before its end in the whole.
  if (const int64_t dim = perGroup ? 1 : 0; ofTokens->splits(dim))
    ends = at::searchsorted(indexTensor(ofTokens->indices(dim), ends.device()), ends.to(at::kLong))
               .to(ends.dtype());
  const Box allGroups = wholeBox(ends.sizes());
  ends = take(ends, allGroups, Layout::make(mesh, {ends.size(0)}, visited)->box(mesh.here())).contiguous();
  // A dry run sees the tokens as forward got them, though autograd has saved them at their experts.
  const auto pieceFor = [&](const Tensor& tensor, const LayoutPtr& layout) {
    return perGroup && !sent.empty() && DryRun::open() != nullptr
               ? pieceWithoutData(*layout, tensor.strides(), tensor.scalar_type())
               : obtain(tensor, layout);
  };
  const Call local = call.with(0, pieceFor(a, ofTokens))
                         .with(1, pieceFor(b, Layout::make(mesh, ofB->shape(), toB)))
                         .with("offs", ends);
  const at::ScalarType dtype = call.given("out_dtype") ? call["out_dtype"].toScalarType() : a.scalar_type();
  const IndexSet own = sent.empty() ? Layout::make(mesh, {ends.size(0)}, groups)->indices(0)
                                    : IndexSet(Range{0, ends.size(0)});
  const Tensor piece = multiplyOwnGroups(local, own, dtype);
  Shape shape{a.size(0), b.size(-1)};
  if (perGroup) shape.insert(shape.begin(), allGroups[0].size());
  return Stack{wrap(piece, Layout::make(mesh, shape, out))};
}

// Each token meets one group's weights. A rank with some of the groups leaves the other tokens' rows zero.
void groupedFactors(Rule& r) {
  if (!r.require(r.dims(0) >= 2 && r.dims(1) >= 2)) return;
  r.multiplyAdds = static_cast<double>(product(r.shape(0))) * static_cast<double>(r.shape(1).back());
  const Dim m = r.factor(), k = r.factor(Kind::Sum), n = r.factor();
  if (r.dims(0) != 2) {
    r.out({});
  } else if (r.dims(1) == 2) {
    r.in(0, {m, k}).in(1, {k, n}).out({{}, m, n});
  } else {
    r.in(0, {m, k}).in(1, {r.factor(Kind::Masked), k, n}).out({m, n});
  }
}

SHARDWRIGHT_RULES(groupedProducts) {
  kernel({"_grouped_mm"}, groupedProduct).declares(groupedFactors).evenIfWhole();
}

}  // namespace

SHARDWRIGHT_FIRST_USE_IMPL(aten, m) {
  m.impl("_grouped_mm", torch::CppFunction::makeFromBoxedFunction<&sendTokensFirst>());
}

}  // namespace shardwright
