// Random numbers belong to the global tensor: every rank draws the whole, as one device would, and keeps its
// piece. Where philox.h can, it draws the same piece alone.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/native_dropout.h>
#include "ops/common/support.h"
#include "ops/random/philox.h"
#include "plugin/operators.h"

namespace shardwright {
namespace {

// A valid probability, mean and deviation. These operators use up the same numbers whatever the values are.
constexpr double kFiller = 0.5;

// A GPU's dropout picks its kernel, and with it the mask, by the widest aligned vector that it can load: at
// most this many elements, and one unless the tensor is dense.
constexpr int64_t kWidestVector = 8;

int64_t misalignmentOf(const Tensor& tensor) {
  if (!tensor.is_cuda()) return 0;
  return tensor.is_non_overlapping_and_dense() ? tensor.storage_offset() % kWidestVector : 1;
}

// A plain tensor with the geometry of `like`, which must be dense unless `shift` is 0.
Tensor blankLike(const Tensor& like, int64_t shift = 0) {
  if (shift == 0) return at::empty_strided(like.sizes(), like.strides(), like.options());
  return at::empty({shift + like.numel()}, like.options()).as_strided(like.sizes(), like.strides(), shift);
}

Tensor standIn(const Tensor& tensor, const LayoutPtr& layout, bool read) {
  if (!read) return blankLike(tensor);
  if (tensor.sizes() == at::IntArrayRef(layout->shape()) && tensor.is_non_overlapping_and_dense()) {
    const Tensor piece = obtain(tensor, layout),
                 whole = blankLike(tensor, misalignmentOf(tensor)).fill_(kFiller);
    const Coordinates here = layout->mesh().here();
    put(whole, Layout::whole(layout->mesh(), layout->shape())->box(here), layout->box(here), piece, false);
    return whole;
  }
  Tensor whole = gathered(tensor);
  const int64_t shift = misalignmentOf(tensor);
  if (shift == 0 || !whole.is_non_overlapping_and_dense()) return whole;
  const Shape order = at::infer_dense_strides(tensor.sizes(), tensor.strides());
  return blankLike(whole, shift).as_strided(whole.sizes(), order, shift).copy_(whole);
}

// All but the box and the input, if the call is one that Philox may serve. Every rank answers alike.
std::optional<philox::Request> philoxRequest(const Call& call) {
  using philox::Op;
  const std::string name = baseName(call.op);
  philox::Request request;
  if (name == "uniform_" || name == "rand_like") {
    request = {Op::Uniform, call.real("from"), call.real("to", 1)};
  } else if (name == "normal_" || name == "randn_like") {
    request = {Op::Normal, call.real("mean"), call.real("std", 1)};
  } else if (name == "bernoulli_" && call["p"].isDouble()) {
    request = {Op::Bernoulli, call.real("p")};
  } else if (name == "native_dropout" && (!call.given("train") || call.flag("train"))) {
    request = {Op::Dropout, call.real("p")};
  } else {
    return std::nullopt;
  }
  const Tensor self = call.tensor(0);
  const at::Device device = self.device();
  if (philox::engineFor(device.type()) == nullptr || !self.is_non_overlapping_and_dense() ||
      call.flag("pin_memory") || (call.given("device") && call["device"].toDevice() != device) ||
      (call.given("layout") && call["layout"].toLayout() != at::kStrided) ||
      (call.given("memory_format") && call["memory_format"].toMemoryFormat() != at::MemoryFormat::Preserve))
    return std::nullopt;
  request.generator = call.given("generator") ? call["generator"].toGenerator()
                                              : at::globalContext().defaultGenerator(device);
  if (!request.generator.defined() || request.generator.device().type() != device.type()) return std::nullopt;
  request.options =
      at::device(device).dtype(call.given("dtype") ? call["dtype"].toScalarType() : self.scalar_type());
  request.sizes = self.sizes();
  request.strides = self.strides();
  request.storageOffset = self.storage_offset();
  return request;
}

philox::Pieces cutFromWhole(const philox::Request& request) {
  using philox::Op;
  const int64_t shift = request.op == Op::Dropout ? request.storageOffset % kWidestVector : 0;
  const Tensor whole = at::empty({shift + c10::multiply_integers(request.sizes)}, request.options)
                           .as_strided(request.sizes, request.strides, shift);
  const Box all = wholeBox(request.sizes);
  philox::Pieces results{whole};
  switch (request.op) {
    case Op::Uniform:
      whole.uniform_(request.first, request.second, request.generator);
      break;
    case Op::Normal:
      whole.normal_(request.first, request.second, request.generator);
      break;
    case Op::Bernoulli:
      whole.bernoulli_(request.first, request.generator);
      break;
    case Op::Dropout:
      put(whole.fill_(kFiller), all, request.box, request.input, false);
      auto [values, mask] = at::native_dropout(whole, request.first, true);
      results = {std::move(values), std::move(mask)};
  }
  for (Tensor& result : results) result = copyInOrder(take(result, all, request.box), request.strides);
  return results;
}

// The operator shardwright::draw_piece, which a graph can record. `input` gives the dtype and the device, and
// `ranges` lists the piece's indices as triples of a dim, a beginning and an end. Ranks may go different ways
// in here, so it must not communicate.
philox::Pieces drawRanges(const Tensor& input, int64_t op, double first, double second, at::IntArrayRef sizes,
                          at::IntArrayRef strides, int64_t offset, at::IntArrayRef ranges,
                          const std::optional<at::Generator>& generator) {
  philox::Request request{static_cast<philox::Op>(op), first, second, input.options()};
  std::tie(request.sizes, request.strides, request.storageOffset) = std::tie(sizes, strides, offset);
  request.box.resize(sizes.size());
  for (size_t k = 0; k + 2 < ranges.size(); k += 3)
    request.box.at(ranges[k]).append({ranges[k + 1], ranges[k + 2]});
  if (request.op == philox::Op::Dropout) request.input = input;
  if (input.is_meta()) {
    Shape own;
    std::ranges::transform(request.box, std::back_inserter(own), &IndexSet::size);
    philox::Pieces blanks{emptyInOrder(own, strides, request.options)};
    if (request.input.defined()) blanks.push_back(at::empty_like(blanks[0], at::kBool));
    return blanks;
  }
  request.generator = generator.value_or(at::globalContext().defaultGenerator(input.device()));
  return philox::draw(request, [&] { return cutFromWhole(request); });
}

Stack drawPiece(const Call& call, const philox::Request& request, const LayoutPtr& layout) {
  static const auto op = typedOperator("shardwright::draw_piece", drawRanges);
  const Tensor self = call.tensor(0);
  Shape ranges;
  for (int d = 0; d < layout->dims(); ++d)
    for (const IndexSet own = layout->indices(d); const Range& range : own.ranges())
      ranges.insert(ranges.end(), {d, range.begin, range.end});
  const Tensor input =
      request.op == philox::Op::Dropout ? obtain(self, layout) : at::empty({0}, request.options);
  Stack results;
  for (const Tensor& piece :
       op.call(input, static_cast<int64_t>(request.op), request.first, request.second, request.sizes,
               request.strides, request.storageOffset, ranges,
               call.given("generator") ? std::optional(request.generator) : std::nullopt))
    results.emplace_back(wrap(piece, layout, self.strides()));
  return isInPlace(call) ? Stack{self.copy_(results[0].toTensor())} : results;
}

Stack draw(const Call& call, bool readsFirst) {
  const Mesh& mesh = meshOf(call);
  const Tensor first = call[0].isTensor() ? call.tensor(0) : call.tensor(1);
  LayoutPtr layout = pieceOn(first, mesh).layout->settled();
  for (const IValue& value : call.args)
    if (value.isTensor() && value.toTensor().sizes() != first.sizes() && value.toTensor().numel() > 1)
      layout = Layout::whole(mesh, first.sizes().vec());
  if (const std::optional<philox::Request> request = layout->isWhole() ? std::nullopt : philoxRequest(call))
    return drawPiece(call, *request, layout);

  Call plain = call;
  for (size_t k = 0; k < plain.args.size(); ++k)
    mapTensors(plain.args[k], [&](const Tensor& tensor) {
      return isSharded(tensor) ? standIn(tensor, layout, k > 0 || readsFirst) : tensor;
    });
  // A mask of bools takes the same draws in less memory.
  if (baseName(call.op) == "bernoulli_" && call["p"].isDouble() && first.is_cpu())
    plain[0] = at::empty_strided(first.sizes(), first.strides(), at::kBool);

  Stack results = plain.run();
  if (isInPlace(call)) {
    if (isSharded(first)) first.copy_(results[0].toTensor());
    return {first};
  }
  for (IValue& result : results) {
    const Tensor whole = result.toTensor();
    const bool fits = whole.sizes() == first.sizes() && !layout->isWhole();
    result = fits ? wrap(copyInOrder(obtain(whole, layout), whole.strides()), layout, whole.strides())
                  : wrapWhole(whole, mesh);
  }
  return results;
}

// Which numbers an element gets depends on the strides, and a whole view that lies in a copy has others.
std::optional<Stack> drawUnlessPlain(const Call& call, bool readsFirst) {
  const bool plain = std::ranges::all_of(call.args, [](const IValue& value) {
    if (!value.isTensor() || !isSharded(value.toTensor())) return true;
    return layoutOf(value.toTensor())->isWhole() && !valueOf(value.toTensor()).isDetached();
  });
  return plain ? std::nullopt : std::optional(draw(call, readsFirst));
}

// As on one device, the winners of a race in which each class has an exponential clock.
std::optional<Stack> race(const Call& call) {
  const Tensor self = call.tensor(0);
  const int64_t count = call.integer("num_samples");
  if (self.dim() < 1 || self.dim() > 2 || !self.is_floating_point() || self.numel() == 0 || count < 1 ||
      count > self.size(-1) || (count > 1 && call.flag("replacement")))
    return std::nullopt;
  const Tensor valid = self.isfinite().logical_and_(self.ge(0)).all(-1).logical_and(self.gt(0).any(-1)).all();
  at::_assert_async(gathered(valid),
                    "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0");
  const Tensor times =
      self.div(at::empty_like(self).exponential_(1, call["generator"].toOptional<at::Generator>()));
  return Stack{count == 1 ? times.argmax(-1, true) : std::get<1>(times.topk(count))};
}

SHARDWRIGHT_RULES(random) {
  kernel({"multinomial"}, race).declares("... _ -> ... _");
  kernel(
      {"bernoulli_", "bernoulli.p", "bernoulli.Tensor", "normal_", "normal_functional", "uniform", "random",
       "exponential", "cauchy", "log_normal", "geometric", "rand_like", "randn_like", "randint_like"},
      [](const Call& call) { return drawUnlessPlain(call, false); })
      .declares(elementwise)
      .evenIfWhole();
  kernel({"bernoulli.", "normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor",
          "native_dropout", "_fused_dropout"},
         [](const Call& call) { return drawUnlessPlain(call, true); })
      .declares(elementwise)
      .evenIfWhole();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(
      "draw_piece(Tensor input, int op, float first, float second, int[] sizes, int[] strides, int offset, "
      "int[] ranges, Generator? generator=None) -> Tensor[]",
      {at::Tag::nondeterministic_seeded});
  m.impl("draw_piece", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, drawRanges));
}

}  // namespace shardwright
