// Average pooling, interpolation, and padding by reflection or replication: all are separable linear maps.
#include <ATen/native/Pool.h>

#include "ops/common/taps.h"

namespace shardwright {
namespace {

// The taps of spatial dim k of `dims`, for an input of that length. Throws if the call is wrong.
using MakeTaps = std::function<Taps(const Call& call, int64_t k, int64_t dims, int64_t length)>;

Taps averagePool(const Call& call, int64_t k, int64_t dims, int64_t length) {
  const Shape kernels = perDim(call, "kernel_size", dims);
  const int64_t kernel = kernels[k], stride = perDim(call, "stride", dims, kernels)[k];
  const int64_t padding = perDim(call, "padding", dims)[k];
  TORCH_CHECK(kernel > 0 && stride > 0 && (dims < 3 || kernel <= length));
  const int64_t outputs =
      at::native::pooling_output_shape<int64_t>(length, kernel, padding, stride, 1, call.flag("ceil_mode"));
  const bool overridden = call.given("divisor_override"), countsPadding = call.flag("count_include_pad");
  const int64_t fixed = overridden && k == 0 ? call.integer("divisor_override") : 1;
  TORCH_CHECK(outputs > 0 && fixed != 0);
  Taps taps = averagingTaps(outputs, [&](int64_t o) {
    const Range padded{o * stride - padding, std::min(o * stride - padding + kernel, length + padding)};
    const Range real{std::max<int64_t>(padded.begin, 0), std::min(padded.end, length)};
    return Average{real, overridden ? fixed : (countsPadding ? padded : real).size()};
  });
  taps.anchor = slidingWindow(0, outputs, kernel, stride, padding).anchor;
  return taps;
}

Taps adaptivePool(const Call& call, int64_t k, int64_t dims, int64_t length) {
  const int64_t outputs =
      call.given("grad_output") ? call.tensor(0).size(k - dims) : perDim(call, "output_size", dims)[k];
  TORCH_CHECK(outputs > 0);
  Taps taps = averagingTaps(outputs, [&](int64_t o) {
    const Range range{o * length / outputs, ceilDiv((o + 1) * length, outputs)};
    return Average{range, range.size()};
  });
  taps.anchor = proportional(length, outputs);
  return taps;
}

Taps pad(const Call& call, int64_t k, int64_t dims, int64_t length) {
  const Shape amounts = call.ints("padding");
  TORCH_CHECK(std::ssize(amounts) == 2 * dims);
  const int64_t before = amounts[2 * (dims - 1 - k)], after = amounts[2 * (dims - 1 - k) + 1];
  const bool reflects = baseName(call.op).starts_with("reflection");
  TORCH_CHECK(length + before + after > 0 && (!reflects || std::max(before, after) < length));
  Taps taps = copyingTaps(length + before + after, [&](int64_t o) {
    const int64_t i = o - before;
    return reflects ? length - 1 - std::abs(length - 1 - std::abs(i)) : std::clamp<int64_t>(i, 0, length - 1);
  });
  taps.anchor = [before](int64_t o) { return o - before; };
  return taps;
}

// Runs the forward operator on lines, with every other spatial dim of size 1.
Taps interpolate(const Call& call, int64_t k, int64_t dims, int64_t length) {
  std::string name = call.op.operator_name().name;
  if (call.given("grad_output")) name.erase(name.rfind("_backward"));
  const Shape sizes = call.ints("output_size");
  TORCH_CHECK(std::ssize(sizes) == dims && sizes[k] > 0);
  const int64_t outputs = sizes[k];
  Shape shape(dims + 2, 1), outputSize(dims, 1);
  // Antialiasing treats both dims alike, but in torch 2.11 it is wrong for an image of one column.
  const int64_t along = name.ends_with("_aa") ? dims - 1 : k;
  outputSize[along] = outputs;
  Call onLines{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), ""), {Tensor(), outputSize}};
  if (call.given("align_corners")) onLines.args.push_back(call["align_corners"]);
  const IValue& factor = call.args[call.args.size() - dims + k];
  for (int64_t d = 0; d < dims; ++d) onLines.args.push_back(d == along ? factor : IValue());

  const auto real = [](int64_t n) { return static_cast<double>(n); };
  const bool corners = call.flag("align_corners"), scaled = factor.isDouble() && factor.toDouble() > 0;
  const double step = corners  ? real(length - 1) / real(std::max<int64_t>(outputs - 1, 1))
                      : scaled ? 1 / factor.toDouble()
                               : real(length) / real(outputs);
  const auto centre = [&](int64_t o) { return static_cast<int64_t>(step * (real(o) + (corners ? 0 : 0.5))); };
  // The widest filter, Lanczos, reaches 3 steps. Some kernels ignore the factor at sizes that they treat
  // apart.
  const double slack = corners ? 0 : std::abs(step * real(outputs) - real(length));
  const auto reach =
      static_cast<int64_t>((name.ends_with("_aa") ? 3.5 : 0.5) * std::max(step, 1.0) + slack) + 4;
  const auto apply = [&](const Tensor& lines) {
    shape[1] = lines.size(0);
    shape[along + 2] = length;
    return onLines.with(0, lines.view(shape)).result().reshape({lines.size(0), outputs});
  };
  // Source positions are rounded in the precision of the data.
  const bool precise = call.tensor(0).scalar_type() == at::kDouble;
  Taps taps = measuredTaps(length, reach, centre, apply, precise ? at::kDouble : at::kFloat);
  taps.anchor = proportional(length, outputs);
  return taps;
}

// Gradients that are told only the input's sizes go where the forward input was, or else where their own
// owner is.
LayoutPtr inputLayout(const Call& call, const Shape& shape, int64_t first) {
  const LayoutPtr own = layoutOf(call.tensor("grad_output"));
  const LayoutPtr like = call.given("self") ? layoutOf(call.tensor("self")) : gradientHint();
  const bool known = like && like->shape() == shape && &like->mesh() == &own->mesh();
  Placements placements = own->placements();
  for (int a = 0; a < own->mesh().rank(); ++a) {
    Placement& placement = placements[a];
    if (known && (*like)[a].dim >= first && (placement.isWhole() || placement.dim == (*like)[a].dim)) {
      placement = (*like)[a];
    } else if (placement.dim >= first) {
      const int64_t length = shape[placement.dim];
      placement.split = placement.split.pulledBack(length, proportional(placement.split.size(), length));
    }
  }
  return Layout::make(own->mesh(), shape, std::move(placements));
}

void separable(Rule& r, int64_t dims, const MakeTaps& make) {
  const Call& call = r.call();
  const bool backward = call.given("grad_output"), sized = call.given("input_size");
  const Shape shape = sized ? call.ints("input_size") : r.shape("self");
  const int64_t first = std::ssize(shape) - dims;
  if (!r.require(first == 2 || (first == 1 && baseName(call.op).find("upsample") == std::string::npos)))
    return;

  Dims all = r.factors(first);
  bool spread = false;
  for (int64_t d = first; d < first + dims; ++d)
    spread |= splitsDim(call.tensor(0), d) || splitsDim(call.tensor("self"), d);
  std::vector<Taps> taps;
  for (int64_t k = 0; k < dims && spread && product(shape) > 0; ++k) {
    taps.push_back(make(call, k, dims, shape[first + k]));
    if (backward) r.require(r.dims(0) == first + dims && r.shape(0)[first + k] == taps.back().outputs());
  }
  // Integer kernels round in ways of their own.
  const bool exact = !c10::isIntegralType(call.tensor(0).scalar_type(), true) ||
                     std::ranges::none_of(taps, &Taps::hasWeights);
  for (size_t k = 0; k < taps.size() && exact; ++k) all.push_back(r.factor(Kind::Exchange).loosely());
  r.in("self", all).in("grad_output", all).sizes("input_size", all).out(all);
  if (!backward) r.linear("self");
  r.across = [=](const Local& local) {
    const Tensor tensor = local.tensor(0);
    return Stack{backward ? resampleBackward(tensor, inputLayout(local, shape, first), taps)
                          : resample(tensor, taps)};
  };
}

void registerSeparable(const std::string& stem, const Shape& counts, const MakeTaps& make,
                       const char* suffix = "") {
  for (const int64_t dims : counts) {
    const std::string name = text(stem, dims, "d", suffix);
    const auto build = [=](Rule& r) { separable(r, dims, make); };
    rule({name + "."}, build).readsScalars().remembersLayout();
    rule({name + "_backward"}, build).readsScalars();
  }
}

SHARDWRIGHT_RULES(resample) {
  registerSeparable("avg_pool", {2, 3}, averagePool);
  registerSeparable("_adaptive_avg_pool", {2, 3}, adaptivePool);
  for (const char* stem : {"reflection_pad", "replication_pad"}) registerSeparable(stem, {1, 2, 3}, pad);
  for (const char* stem : {"upsample_nearest", "_upsample_nearest_exact"})
    registerSeparable(stem, {1, 2, 3}, interpolate);
  registerSeparable("upsample_linear", {1}, interpolate);
  for (const char* stem : {"upsample_bilinear", "upsample_bicubic"})
    registerSeparable(stem, {2}, interpolate);
  registerSeparable("upsample_trilinear", {3}, interpolate);
  for (const char* stem : {"_upsample_bilinear", "_upsample_bicubic", "_upsample_lanczos"})
    registerSeparable(stem, {2}, interpolate, "_aa");
}

}  // namespace
}  // namespace shardwright
