// Running a view operator.
#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include "plugin/comm/recording.h"
#include "plugin/dispatch/cache.h"
#include "plugin/layout/error.h"
#include "plugin/tensor/ghost.h"

namespace shardwright {
namespace {

// A plan, and how its local views lay in the pieces that they were last taken of. The next piece mostly lies
// the same, and then needs no operator.
class RepeatedView {
 public:
  explicit RepeatedView(ViewPlanPtr own) : plan(std::move(own)), last_(plan->outputs.size()) {}

  Tensor localView(size_t k, const Tensor& piece) const {
    Geometry& last = last_[k];
    if (piece.key_set() == last.keys && piece.strides().equals(last.from) && !isRecording())
      return restrided(piece, last.sizes, last.strides, last.shift);
    Tensor view = plan->outputs[k].local(piece);
    if (!at::isTensorSubclassLike(piece) && view.key_set() == piece.key_set() &&
        view.dtype() == piece.dtype() && view.numel() > 0 && view.is_alias_of(piece) && !view.is_same(piece))
      last = {piece.key_set(), at::DimVector(piece.strides()), at::DimVector(view.sizes()),
              at::DimVector(view.strides()), view.storage_offset() - piece.storage_offset()};
    return view;
  }

  const ViewPlanPtr plan;

 private:
  struct Geometry {
    c10::DispatchKeySet keys;
    at::DimVector from, sizes, strides;
    int64_t shift = 0;
  };
  mutable c10::SmallVector<Geometry, 1> last_;
};

ViewPlanPtr makePlan(const Invocation& invocation, Value& source) {
  const Tensor& self = invocation.slots[0].tensor;
  const Entry& entry = *invocation.traits.entry;
  Call call = invocation.call();
  if (entry.viewsStorage && !call.given("storage_offset")) call["storage_offset"] = self.storage_offset();
  const LayoutPtr& layout = source.piece().layout;
  call[0] = ghostOf(layout->shape(), source.strides(), source.offset(), self.scalar_type(),
                    self.storage().nbytes());
  return planView(entry, call, layout, source.isIrregular(), invocation.hint);
}

// All the memory that `self` is a view of, taken for the same kind of numbers as `self` takes it.
ValuePtr storageOf(const Tensor& self) {
  Value& root = valueOf(self).root();
  if (readsAlike(root.piece().data, self)) return share(root);
  Tensor all = wrap(share(root), &self);
  if (all.is_conj()) all = all._conj();
  if (all.is_neg()) all = all._neg_view();
  if (all.dtype() != self.dtype()) {
    // A wider element starts at a multiple of its size.
    const int64_t unit = std::max<int64_t>(self.element_size() / all.element_size(), 1);
    const auto span = static_cast<int64_t>(at::detail::computeStorageNbytes(all.sizes(), all.strides(), 1));
    const int64_t first = ceilDiv(root.offset(), unit) * unit, end = (root.offset() + span) / unit * unit;
    all = all.as_strided({std::max<int64_t>(end - first, 0)}, {1}, first).view(self.scalar_type());
  }
  if (self.is_conj()) all = all._conj();
  if (self.is_neg()) all = all._neg_view();
  return share(valueOf(all));
}

// While a graph is recorded, the refusal makes it run eagerly, on the view itself.
void requireWithinExcerpt(const Call& call) {
  const Tensor self = call.tensor(0);
  Value& root = valueOf(self).root();
  const Excerpt excerpt = root.record().excerpt;
  const Shape sizes = call.ints("size"), strides = call.ints("stride");
  if (excerpt == Excerpt::None || sizes.size() != strides.size()) return;
  const bool absolute = call.given("storage_offset");
  const size_t end = at::detail::computeStorageNbytes(
      sizes, strides, self.element_size(), absolute ? call.integer("storage_offset") : self.storage_offset());
  if (excerpt == Excerpt::Strided || (excerpt == Excerpt::Shifted && absolute) ||
      end > root.lastLayout()->numel() * root.piece().data.element_size())
    refuse(
        "as_strided cannot follow a view across the border of a compiled graph. (It is also a step of stft "
        "and fill_diagonal_.) Clone that view first, or keep both steps in one graph.");
}

}  // namespace

void runView(Invocation& invocation) {
  const Traits& traits = invocation.traits;
  const Tensor& self = invocation.slots[0].tensor;
  const bool ofStorage = traits.entry->viewsStorage;
  if (ofStorage) requireWithinExcerpt(invocation.call());
  const ValuePtr storage = ofStorage ? storageOf(self) : ValuePtr();
  Value& source = ofStorage ? *storage : valueOf(self);

  thread_local PlanCache<RepeatedView> cache;
  const auto make = [&] { return std::make_shared<const RepeatedView>(makePlan(invocation, source)); };
  const auto repeated =
      ofStorage || invocation.known != nullptr ? make() : cache.find(CallKey(invocation), make);
  const ViewPlanPtr& plan = repeated->plan;
  const Tensor copy = plan->read ? plan->read(narrowedPiece(*plan, source.piece())) : Tensor();
  const auto output = [&](size_t k) {
    Tensor data = repeated->localView(k, plan->read ? copy : source.unfetched());
    return wrap(c10::make_intrusive<Value>(share(source), plan, k, copy, std::move(data)),
                traits.isView ? &self : nullptr);
  };

  invocation.stack.resize(invocation.first);
  if (traits.op.schema().returns()[0].type()->kind() == c10::TypeKind::ListType) {
    c10::List<Tensor> outputs;
    for (size_t k = 0; k < plan->outputs.size(); ++k) outputs.push_back(output(k));
    invocation.stack.emplace_back(std::move(outputs));
  } else {
    invocation.stack.emplace_back(output(0));
  }
}

}  // namespace shardwright
