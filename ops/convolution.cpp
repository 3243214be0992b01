// Convolution. Batch, groups and output channels split freely, input channels give a pending sum, and spatial
// splits exchange halos.
#include <ATen/ops/convolution.h>
#include "ops/common/halo.h"
#include "plugin/comm/in_flight.h"

namespace shardwright {
namespace {

// The arguments, with one entry per spatial dim.
struct Geometry {
  explicit Geometry(const Call& call)
      : input(call.tensor("input").sizes().vec()),
        weight(call.tensor("weight").sizes().vec()),
        dims(std::ssize(input) - 2),
        groups(call.integer("groups")),
        transposed(call.flag("transposed")),
        stride(perDim(call, "stride", dims)),
        padding(perDim(call, "padding", dims)),
        dilation(perDim(call, "dilation", dims)),
        extra(perDim(call, "output_padding", dims, Shape(dims))) {}

  int64_t extent(int64_t k) const { return dilation[k] * (weight[k + 2] - 1) + 1; }

  bool isValid() const {
    if (input.size() != weight.size() || groups <= 0 || weight[0] % groups != 0 || product(input) == 0 ||
        product(weight) == 0 || input[1] != (transposed ? weight[0] : weight[1] * groups))
      return false;
    for (int64_t k = 0; k < dims; ++k)
      if (stride[k] <= 0 || dilation[k] <= 0 || padding[k] < 0 || extra[k] < 0 ||
          (transposed && extra[k] >= std::max(stride[k], dilation[k])) || length(k) <= 0)
        return false;
    return true;
  }

  int64_t length(int64_t k) const {
    return transposed ? (input[k + 2] - 1) * stride[k] - 2 * padding[k] + extent(k) + extra[k]
                      : floorDiv(input[k + 2] + 2 * padding[k] - extent(k), stride[k]) + 1;
  }

  Shape output() const {
    Shape shape{input[0], transposed ? weight[1] * groups : weight[0]};
    for (int64_t k = 0; k < dims; ++k) shape.push_back(length(k));
    return shape;
  }

  Window window(int64_t k) const {
    const int64_t e = extent(k), s = stride[k], p = padding[k];
    if (!transposed) return slidingWindow(k + 2, length(k), e, s, p);
    // Nothing lies beyond the input's ends: zeros there would turn an infinite weight into NaN.
    const auto reads = [=, n = input[k + 2]](Range o) {
      const int64_t first = std::clamp<int64_t>(ceilDiv(o.begin + p - e + 1, s), 0, n - 1);
      return Range{first, std::clamp(floorDiv(o.end - 1 + p, s) + 1, first + 1, n)};
    };
    return {k + 2, length(k), reads, proportional(input[k + 2], length(k))};
  }

  // The outputs that the unpadded operator makes of the inputs that a rank reads.
  Range made(const Halos& halos, const Window& w) const {
    if (!transposed) return halos.outputs(w);
    const int64_t k = w.dim - 2;
    const Range in = halos.reads(w);
    return {in.begin * stride[k] - padding[k], (in.end - 1) * stride[k] - padding[k] + extent(k)};
  }

  Shape input, weight;
  int64_t dims, groups;
  bool transposed;
  Shape stride, padding, dilation, extra;
};

// An input that is whole where the gradient is split is cut, which costs nothing.
Halos halosOf(const Local& local, const Geometry& g, const Dims& space) {
  LayoutPtr input = layoutOf(local.tensor("input"));
  std::vector<Window> windows;
  for (int64_t k = 0; k < g.dims; ++k) {
    for (int a = 0; a < local.mesh.rank(); ++a)
      if (local.factors[a].dim == space[k].factor && (*input)[a].isWhole())
        input = input->with(
            a, Placement::along(k + 2, cut(local.mesh, a, input->placements(), k + 2, g.input[k + 2])));
    if (input->splits(k + 2)) windows.push_back(g.window(k));
  }
  return {input, std::move(windows)};
}

// The call on a grown piece, whose halos take the place of the padding.
Call unpadded(const Local& local, const Geometry& g, const Halos& halos, const Tensor& grown) {
  Shape padding = g.padding, extra = g.extra;
  for (const Window& w : halos.windows()) padding[w.dim - 2] = extra[w.dim - 2] = 0;
  const Tensor weight = pieceOf(local.tensor("weight"));
  return local.with("input", grown)
      .with("weight", weight)
      .with("padding", padding)
      .with("output_padding", extra)
      .with("groups", g.groups == 1 ? 1 : weight.size(0) / (g.weight[0] / g.groups));
}

at::IntArrayRef orderOf(const Call& call) {
  static constexpr std::array<int64_t, 3> kChannelsLast{4, 1, 2};
  const Tensor weight = call.tensor("weight");
  // PyTorch takes a sequence for an image of one row, after it has made the input contiguous.
  if (weight.dim() == 3) {
    const Shape sizes{weight.size(0), weight.size(1), 1, weight.size(2)};
    const Shape strides{weight.stride(0), weight.stride(1), weight.size(2) * weight.stride(2),
                        weight.stride(2)};
    return c10::is_channels_last_strides_2d(sizes, strides) ? at::IntArrayRef(kChannelsLast)
                                                            : at::IntArrayRef();
  }
  const at::IntArrayRef order = imageOrder(call.tensor("input"));
  return order.empty() ? imageOrder(weight) : order;
}

Stack forward(const Local& local, const Dims& space) {
  const Geometry g(local);
  const Halos halos = halosOf(local, g, space);
  const LayoutPtr layout = halos.output(local.layout(0, g.output()));
  const Tensor input = obtain(local.tensor("input"), halos.input());
  // A transposed window may leave outputs untouched, and those need the bias too.
  Tensor bias = local.given("bias") ? pieceOf(local.tensor("bias")) : Tensor();
  const IValue fused = g.transposed || !bias.defined() ? IValue() : IValue(std::exchange(bias, Tensor()));
  const auto convolve = [&](const Tensor& grown, const Shape& shape) {
    if (grown.numel() == 0 || product(shape) == 0) {
      const Tensor zeros = grown.new_zeros(shape);
      return fused.isNone() ? zeros : zeros.add(alongDim(fused.toTensor(), 1, zeros.dim()));
    }
    Tensor made = unpadded(local, g, halos, grown).with("bias", fused).result();
    for (const Window& w : halos.windows())
      if (g.transposed) made = reframe(made, w.dim, g.made(halos, w), halos.outputs(w));
    return made;
  };
  const auto convolvePart = [&](const Tensor& grown, Range outputs) {
    return convolve(grown, sizesWith(layout->localShape(), halos.windows()[0].dim, outputs.size()));
  };
  Tensor piece = !g.transposed && halos.hasLargeInterior()
                     ? halos.interiorFirst(input, convolvePart)
                     : convolve(halos.grow(input), layout->localShape());
  if (bias.defined()) piece = piece.add(alongDim(bias, 1, piece.dim()));
  return {wrap(piece, layout, orderOf(local))};
}

Stack backward(const Local& local, const Dims& space) {
  const Geometry g(local);
  const Halos halos = halosOf(local, g, space);
  const Tensor input = local.tensor("input"), weight = local.tensor("weight"),
               incoming = local.tensor("grad_output");
  Tensor gradient = obtain(incoming, halos.output(layoutOf(incoming)));
  const Tensor piece = local.wants(1) ? obtain(input, halos.input()) : Tensor();
  // The input's halos travel while its gradient is computed, and that gradient's while the weight's is.
  InFlight arriving, leaving;
  Tensor grown, shrunk, ofWeight;
  arriving.start([&] {
    grown = piece.defined() ? halos.grow(piece)
                            : emptyInOrder(halos.grownShape(), input.strides(), input.options());
  });
  const bool empty = grown.numel() == 0 || gradient.numel() == 0;
  for (const Window& w : halos.windows())
    if (!empty) gradient = reframe(gradient, w.dim, halos.outputs(w), g.made(halos, w));
  // The first of the two reads only the input's geometry.
  const auto gradientOf = [&](int operand) {
    if (empty) return at::zeros_like(operand == 0 ? grown : pieceOf(weight));
    const c10::List<bool> mask({operand == 0, operand == 1, false});
    return unpadded(local, g, halos, grown)
        .with("grad_output", gradient)
        .with("output_mask", mask)
        .run()[operand]
        .toTensor();
  };
  if (local.wants(0)) {
    const Tensor ofGrown = gradientOf(0);
    leaving.start([&] { shrunk = halos.shrink(ofGrown); });
  }
  arriving.wait();
  if (local.wants(1)) ofWeight = gradientOf(1);
  leaving.wait();

  Stack results(3, Tensor());
  if (local.wants(0)) {
    LayoutPtr layout = local.layout(0, g.input);
    for (const Window& w : halos.windows())
      for (const int a : halos.input()->axesAlong(w.dim)) layout = layout->with(a, (*halos.input())[a]);
    results[0] = wrap(shrunk, layout, orderOf(local));
  }
  if (local.wants(1)) results[1] = wrap(ofWeight, local.layout(1, g.weight), orderOf(local));
  return results;
}

void convolution(Rule& r) {
  const Call& call = r.call();
  const bool isBackward = call.given("grad_output");
  const auto sameType = [&](Arg arg) {
    return !call.given(arg) || call.tensor(arg).dtype() == call.tensor("input").dtype();
  };
  if (!r.require(r.dims("input") >= 3 && sameType("weight") && sameType("bias") && sameType("grad_output")))
    return;
  const Geometry g(call);
  if (!r.require(g.isValid() && (!isBackward || r.shape("grad_output") == g.output()))) return;

  const Dim batch = r.factor(isBackward ? Kind::Sum : Kind::Free);
  Dim in, out;
  if (g.groups == 1) {
    in = r.factor(isBackward ? Kind::Free : Kind::Sum);
    out = r.factor(isBackward ? Kind::Sum : Kind::Free);
  } else {
    const Dim group = r.factor();
    in = group.times(g.input[1] / g.groups);
    out = group.times(g.output()[1] / g.groups);
    r.sizes("groups", {group});
  }
  Dims filter = g.transposed ? Dims{in, out} : Dims{out, in}, space;
  if (g.groups > 1) filter.pop_back();
  for (const Dim& dim : r.factors(g.dims, Kind::Masked)) space.push_back(dim.loosely());
  const Dims input = Dims{batch, in} + space, output = Dims{batch, out} + space;
  r.in("input", input).in("weight", filter).in("bias", {out}).in("grad_output", output).addend("bias");
  isBackward ? r.out(input).out(filter).out({}, true) : r.out(output);
  // Each weight meets each position of the output, or of the input if the convolution is transposed.
  const Shape positions = g.transposed ? g.input : g.output();
  const int passes = isBackward ? static_cast<int>(call.wants(0)) + static_cast<int>(call.wants(1)) : 1;
  r.multiplyAdds =
      passes * static_cast<double>(product(positions)) * static_cast<double>(product(g.weight, 1));
  r.across = [=](const Local& local) { return isBackward ? backward(local, space) : forward(local, space); };
}

// The bias gradient is a plain sum, and unlike the other two does not depend on how input channels are split.
std::optional<Stack> biasApart(const Call& call) {
  const Tensor input = call.tensor("input"), weight = call.tensor("weight");
  // The CPU's transposed kernel mistakes the order of a weight that has a dim of one element, as a piece may.
  if (call.flag("transposed") && weight.is_cpu() && !weight.is_contiguous())
    return call.with("weight", weight.contiguous()).run();
  if (!call.wants(2) || input.numel() == 0) return std::nullopt;
  const Tensor gradient = call.tensor("grad_output");
  Stack results(3, Tensor());
  if (call.wants(0) || call.wants(1))
    results = call.with("output_mask", c10::List<bool>({call.wants(0), call.wants(1), false})).run();
  results[2] = gradient.sum(otherDims({1}, gradient.dim()));
  return results;
}

// Frozen TorchScript modules call cuDNN's operators by name.
std::optional<Stack> asPlainConvolution(const Call& call) {
  const std::string name = baseName(call.op);
  const Shape stride = call.ints("stride");
  Tensor result =
      at::convolution(call.tensor(0), call.tensor("weight"), call.tensor("bias"), stride,
                      call.ints("padding"), call.ints("dilation"), name.ends_with("transpose"),
                      call.given("output_padding") ? call.ints("output_padding") : Shape(stride.size()),
                      call.integer("groups"));
  if (call.given("z")) result = result.add(call.tensor("z"), call.real("alpha", 1));
  return Stack{name.ends_with("relu") ? result.relu() : result};
}

SHARDWRIGHT_RULES(convolution) {
  kernel({"cudnn_convolution", "cudnn_convolution_transpose", "cudnn_convolution_relu",
          "cudnn_convolution_add_relu"},
         asPlainConvolution)
      .declares("b -> b");
  rule({"convolution", "_convolution"}, convolution);
  kernel({"convolution_backward"}, biasApart).then(convolution);
}

}  // namespace
}  // namespace shardwright
