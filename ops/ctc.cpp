// The loss of connectionist temporal classification. Each rank takes whole samples, with their targets.
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>
#include <ATen/ops/constant_pad_nd.h>

#include "ops/common/on_host.h"

namespace shardwright {
namespace {

// This rank's samples, as the operator takes them.
struct Utterances {
  LayoutPtr scores;
  Tensor targets;
  Shape frames, lengths;
  /// The size of the last dim of log_alpha, for all samples and for these.
  int64_t states = 1, ownStates = 1;

  /// For a tensor whose first dim counts the samples.
  LayoutPtr bySample(Shape shape) const { return scores->remapped(std::move(shape), {0, 0, 0}); }
};

// Nothing if the call is wrong, so that the operator says so on all ranks.
std::optional<Utterances> ownUtterances(const Call& call) {
  const Mesh& mesh = meshOf(call);
  const Tensor scores = call.tensor("log_probs"), targets = call.tensor("targets");
  const auto isIntegral = [&](const char* name) {
    return !call[name].isTensor() || at::isIntegralType(call.tensor(name).scalar_type(), false);
  };
  const bool isWide = scores.dtype() == at::kFloat || scores.dtype() == at::kDouble;
  if (!canReadValues(mesh) || !isWide || !isIntegral("targets") || scores.dim() != 3 || scores.numel() == 0 ||
      targets.dim() < 1 || targets.dim() > 2 || !isIntegral("input_lengths") ||
      !isIntegral("target_lengths") || call.integer("blank") < 0 || call.integer("blank") >= scores.size(2))
    return std::nullopt;
  const auto numbers = [&](const char* name) {
    return call[name].isTensor() ? numbersIn(onHost(call.tensor(name))).vec() : call.ints(name);
  };
  const Shape frames = numbers("input_lengths"), lengths = numbers("target_lengths");
  const int64_t count = scores.size(1);
  if (std::ssize(frames) != count || std::ssize(lengths) != count || std::ranges::min(frames) < 0 ||
      std::ranges::max(frames) > scores.size(0) || std::ranges::min(lengths) < 0 ||
      (targets.dim() == 1 ? c10::sum_integers(lengths) != targets.numel()
                          : targets.size(0) != count || std::ranges::max(lengths) > targets.size(1)))
    return std::nullopt;

  const LayoutPtr now = pieceOn(scores, mesh).layout;
  Placements placements(mesh.rank());
  for (const int a : now->axesAlong(1)) placements[a] = (*now)[a];
  for (int a = 0; a < mesh.rank(); ++a)
    if ((*now)[a].isSplit() && (*now)[a].dim != 1)
      placements[a] = Placement::along(1, cut(mesh, a, placements, 1, count));
  Utterances own{Layout::make(mesh, now->shape(), std::move(placements))};
  own.states = 2 * std::ranges::max(lengths) + 1;
  Shape starts{0};
  for (const int64_t length : lengths)
    starts.push_back(starts.back() + (targets.dim() == 1 ? length : targets.size(1)));
  IndexSet letters;
  for (const IndexSet samples = own.scores->indices(1); const Range& range : samples.ranges()) {
    for (int64_t k = range.begin; k < range.end; ++k) {
      own.frames.push_back(frames[k]);
      own.lengths.push_back(lengths[k]);
      own.ownStates = std::max(own.ownStates, 2 * lengths[k] + 1);
      letters.append({starts[k], starts[k] + lengths[k]});
    }
  }
  const Tensor all = flat(gathered(targets));
  own.targets = take(all, wholeBox(all.sizes()), {letters}).contiguous();
  return own;
}

std::optional<Stack> alignmentLoss(const Call& call) {
  const std::optional<Utterances> own = ownUtterances(call);
  if (!own) return std::nullopt;
  const Tensor scores = obtain(call.tensor("log_probs"), own->scores);
  Tensor losses = scores.new_empty({0}), alphas = scores.new_empty({0, scores.size(0), own->ownStates});
  if (scores.numel() > 0)
    std::tie(losses, alphas) = at::_ctc_loss(scores, own->targets, own->frames, own->lengths,
                                             call.integer("blank"), call.flag("zero_infinity"));
  const int64_t count = own->scores->shape()[1];
  const Tensor all = wrap(losses, own->bySample({count}));
  return Stack{count == 1 ? wrapWhole(gathered(all), meshOf(call)) : all,
               wrap(at::constant_pad_nd(alphas, {0, own->states - own->ownStates}),
                    own->bySample({count, scores.size(0), own->states}))};
}

std::optional<Stack> alignmentGradient(const Call& call) {
  const std::optional<Utterances> own = ownUtterances(call);
  if (!own) return std::nullopt;
  const auto ofSamples = [&](const char* name) {
    return obtain(call.tensor(name), own->bySample(call.tensor(name).sizes().vec()));
  };
  const Tensor scores = obtain(call.tensor("log_probs"), own->scores), gradient = ofSamples("grad"),
               losses = ofSamples("neg_log_likelihood"), alphas = ofSamples("log_alpha");
  if (scores.numel() == 0) return Stack{wrap(at::zeros_like(scores), own->scores)};
  return Stack{
      wrap(at::_ctc_loss_backward(gradient, scores, own->targets, own->frames, own->lengths,
                                  losses.contiguous(), alphas.narrow(2, 0, own->ownStates).contiguous(),
                                  call.integer("blank"), call.flag("zero_infinity")),
           own->scores)};
}

SHARDWRIGHT_RULES(ctc) {
  // Whether cuDNN takes a batch depends on the lengths in it, so the ranks would not agree.
  kernel({"_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"}, [](const Call& call) {
    return canReadValues(meshOf(call)) ? std::optional(Stack{false}) : std::nullopt;
  }).declares(noFactors);
  kernel({"_ctc_loss"}, alignmentLoss).declares(noFactors);
  kernel({"_ctc_loss_backward"}, alignmentGradient).declares(noFactors);
}

}  // namespace
}  // namespace shardwright
