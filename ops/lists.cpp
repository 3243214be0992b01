// Operators on lists of tensors: the foreach family and the fused optimizers.
#include <ATen/ops/linalg_vector_norm.h>

#include "ops/common/support.h"
#include "plugin/training/bundle.h"

namespace shardwright {
namespace {

constexpr std::string_view kForeach = "_foreach_";

bool isElementwise(const c10::OperatorHandle& op) {
  std::string name = "aten::" + baseName(op).substr(kForeach.size());
  if (name.ends_with('_')) name.pop_back();
  return std::ranges::any_of(std::array{"", "Tensor", "Scalar", "Tensor_Scalar"}, [&](const char* overload) {
    const auto single = c10::Dispatcher::singleton().findSchema({name, overload});
    return single && single->hasTag(at::Tag::pointwise);
  });
}

// Entry k of every list must have the first list's shape, or be a counter.
bool linesUp(const Call& call) {
  const IValue& leading = call[0].isList() ? call[0] : call[1];
  const std::vector<Tensor> first = leading.toTensorVector();
  bool fits = true;
  for (const IValue& value : call.args)
    forEachTensor(value, [&](const Tensor& tensor, int k) {
      if (k < 0) return;
      fits &= k < std::ssize(first) && (tensor.sizes() == first[k].sizes() || tensor.dim() == 0);
    });
  return fits;
}

// One call on all the pieces, so that a GPU still runs one fused kernel. Entry k of each list is laid out
// like entry k of the first.
Stack onAllPieces(const Call& call) {
  const Mesh& mesh = meshOf(call);
  const std::vector<Tensor> first = (call[0].isList() ? call[0] : call[1]).toTensorVector();
  std::vector<LayoutPtr> layouts;
  layouts.reserve(first.size());
  for (const Tensor& tensor : first) {
    const LayoutPtr own = pieceOn(tensor, mesh).layout;
    layouts.push_back(own->hasPending() ? own->settled() : own);
  }

  Call local = call;
  std::vector<std::pair<Tensor, Piece>> writes;
  for (size_t arg = 0; arg < call.args.size(); ++arg) {
    const bool written = call.op.schema().is_mutable({c10::SchemaArgType::input, arg});
    std::vector<Tensor> pieces;
    forEachTensor(call.args[arg], [&](const Tensor& tensor, int k) {
      const bool entry = k >= 0 && tensor.dim() == first[k].dim();
      const LayoutPtr layout = entry ? layouts[k] : Layout::whole(mesh, tensor.sizes().vec());
      Tensor piece = obtain(tensor, layout);
      if (pieceOn(tensor, mesh).layout != layout) piece = copyInOrder(piece, tensor.strides());
      if (written) writes.emplace_back(tensor, Piece{piece, layout});
      pieces.push_back(std::move(piece));
    });
    size_t next = 0;
    mapTensors(local.args[arg], [&](const Tensor&) { return pieces[next++]; });
  }

  Stack results = local.run();
  for (const auto& [tensor, piece] : writes) {
    if (!pieceOn(tensor, mesh).data.is_same(piece.data)) {
      store(tensor, piece);
    } else if (isSharded(tensor)) {
      valueOf(tensor).written();
    }
  }
  for (IValue& result : results) {
    size_t next = 0;
    mapTensors(result, [&](const Tensor& piece) {
      const size_t k = next++;
      return wrap(piece, layouts[k], first[k].strides());
    });
  }
  return results;
}

std::optional<Stack> foreach (const Call& call) {
  return isElementwise(call.op) && linesUp(call) ? onAllPieces(call) : runComposite(call);
}

// The axis along which `source` must be gathered to lie as `target` does, if that is all it takes; or -1.
int gatherAxis(const Tensor& target, const Tensor& source) {
  if (!isSharded(target) || !isSharded(source) || target.sizes() != source.sizes() ||
      target.device() != source.device() || !valueOf(target).isRoot())
    return -1;
  const LayoutPtr from = layoutOf(source), to = layoutOf(target);
  const int a = &from->mesh() == &to->mesh() && !to->hasPending() ? soleAxis(*from, *to) : -1;
  const bool gathers = a >= 0 && (*from)[a].isSplit() && (*to)[a].isWhole() && !to->splits((*from)[a].dim);
  return gathers && from->mesh().axes[a].backend.bundles ? a : -1;
}

// Sources that are split more finely than their targets travel together, in the targets' dtypes.
std::optional<Stack> copyAll(const Call& call) {
  constexpr int64_t kMostBytes = 256 << 20;
  const std::vector<Tensor> targets = call[0].toTensorVector(), sources = call[1].toTensorVector();
  Shape axes;
  for (size_t k = 0; k < targets.size() && targets.size() == sources.size(); ++k)
    axes.push_back(gatherAxis(targets[k], sources[k]));
  if (std::ranges::none_of(axes, [](int64_t a) { return a >= 0; })) return foreach (call);
  for (size_t first = 0, end = 0; first < targets.size(); first = end) {
    if (axes[first] < 0) {
      targets[end++].copy_(sources[first]);
      continue;
    }
    const auto a = static_cast<int>(axes[first]);
    const Axis& axis = layoutOf(targets[first])->mesh().axes[a];
    std::vector<Tensor> parts;
    std::vector<Parcel> parcels;
    for (int64_t bytes = 0; end < targets.size() && axes[end] == a && bytes < kMostBytes; ++end) {
      parts.push_back(pieceOf(sources[end]));
      parcels.push_back(
          parcelOf(*layoutOf(sources[end]), *layoutOf(targets[end]), a, targets[end].scalar_type()));
      bytes += targets[end].numel() * targets[end].element_size();
    }
    const std::vector<Tensor> wholes =
        openParcels(gatherParcels(parts, parcels, axis, targets[first].device()), parcels, axis.size);
    for (size_t k = first; k < end; ++k) {
      pieceOf(targets[k]).copy_(wholes[k - first]);
      valueOf(targets[k]).written();
    }
  }
  return Stack{};
}

std::optional<Stack> fusedStep(const Call& call) {
  if (!linesUp(call)) return std::nullopt;
  return onAllPieces(call);
}

// All the tensors' norms cross each axis in one message.
std::optional<Stack> norms(const Call& call) {
  const std::vector<Tensor> tensors = call[0].toTensorVector();
  const double order = call.real("ord", 2);
  const auto alike = [&](const Tensor& tensor) {
    return tensor.dtype() == tensors[0].dtype() && tensor.device() == tensors[0].device() &&
           tensor.numel() > 0;
  };
  if (order <= 0 || !std::ranges::all_of(tensors, alike)) return runComposite(call);
  const Mesh& mesh = meshOf(call);
  std::vector<LayoutPtr> layouts;
  std::vector<Tensor> pieces;
  for (const Tensor& tensor : tensors) {
    layouts.push_back(pieceOn(tensor, mesh).layout->settled());
    const Tensor piece = obtain(tensor, layouts.back());
    pieces.push_back(piece.numel() > 0 ? piece : piece.new_zeros({1}));
  }
  Tensor all = at::stack(call.with(0, pieces).run()[0].toTensorVector());
  for (int a = 0; a < mesh.rank(); ++a) {
    IndexSet split;
    for (int64_t k = 0; k < std::ssize(layouts); ++k)
      if ((*layouts[k])[a].isSplit()) split.append({k, k + 1});
    if (split.empty()) continue;
    const Box held{IndexSet(Range{0, all.size(0)})}, own{split};
    const Tensor norms = at::linalg_vector_norm(stackAcross(take(all, held, own), mesh.axes[a]), order, 0);
    split == held[0] ? static_cast<void>(all = norms) : put(all, held, own, norms, false);
  }
  std::vector<Tensor> results;
  for (const Tensor& norm : all.unbind()) results.push_back(wrap(norm, Layout::whole(mesh, {})));
  return Stack{results};
}

// An overflow in one rank's piece must skip the step on all.
std::optional<Stack> unscale(const Call& call) {
  const Tensor found = gathered(call.tensor("found_inf")).clone();
  onAllPieces(call.with("found_inf", found));
  Tensor anywhere = found;
  for (const Axis& axis : meshOf(call).axes) anywhere = sumAcross(anywhere, axis);
  call.tensor("found_inf").copy_(anywhere.clamp_max(1));
  return Stack{};
}

void entryByEntry(Rule& r) {
  const Call& call = r.call();
  if (!r.require(linesUp(call))) return;
  int k = 0;
  for (const Tensor& first : (call[0].isList() ? call[0] : call[1]).toTensorVector()) {
    const Dims dims = r.factors(first.dim());
    for (int arg = 0; arg < std::ssize(call.args); ++arg)
      if (call[arg].isList()) r.broadcast(arg, dims, k);
    r.out(dims, true);
    ++k;
  }
}

SHARDWRIGHT_RULES(lists) {
  family([](const c10::OperatorHandle& op) { return op.operator_name().name.starts_with("aten::_foreach_"); })
      .declares(entryByEntry)
      .kernel = foreach;
  kernel({"_foreach_copy_"}, copyAll).declares(entryByEntry);
  kernel({"_foreach_norm"}, norms).declares(noFactors);
  kernel({"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}, fusedStep)
      .declares(entryByEntry);
  kernel({"_amp_foreach_non_finite_check_and_unscale_"}, unscale).declares(entryByEntry);
}

}  // namespace
}  // namespace shardwright
