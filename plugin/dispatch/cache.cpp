#include "plugin/dispatch/cache.h"

#include <bit>

#include "plugin/rules/magnitude.h"

namespace shardwright {

CallKey::CallKey(const Invocation& invocation) {
  const Traits& traits = invocation.traits;
  words_.push_back(traits.id);
  words_.push_back(std::bit_cast<int64_t>(invocation.hint.get()));
  if (invocation.pending || traits.entry->keyedByDirection)
    words_.push_back(static_cast<int>(inBackward()) + 2 * static_cast<int>(at::GradMode::is_enabled()));
  words_.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  for (const Invocation::Slot& slot : invocation.slots) add(slot, static_cast<bool>(traits.entry->view));
  const auto& arguments = traits.op.schema().arguments();
  for (size_t k = 0; k < arguments.size(); ++k) {
    const IValue& value = invocation.args()[k];
    if (invocation.pending) words_.push_back(static_cast<int64_t>(magnitudeOf(value)));
    if (!value.isTensor())
      add(value, traits.entry->keyedByScalars, arguments[k].type()->kind() == c10::TypeKind::NumberType);
  }
}

CallKey::CallKey(std::span<const LayoutPtr> layouts) {
  for (const LayoutPtr& layout : layouts) words_.push_back(std::bit_cast<int64_t>(layout.get()));
}

void CallKey::add(const Invocation::Slot& slot, bool isView) {
  const Tensor& tensor = slot.tensor;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  int64_t facts = 0;
  const auto pack = [&](auto field) { facts = facts << 7 | (static_cast<int64_t>(field) & 127); };
  pack(slot.arg);
  pack(slot.element);
  pack(impl.dim());
  pack(tensor.scalar_type());
  pack(impl.device().type());
  pack(static_cast<int>(impl.is_wrapped_number()) | static_cast<int>(impl.requires_grad()) << 1 |
       static_cast<int>(slot.value != nullptr) << 2);
  words_.push_back(facts);
  words_.append(impl.strides().begin(), impl.strides().end());
  if (slot.value == nullptr) {
    words_.append(impl.sizes().begin(), impl.sizes().end());
    return;
  }
  words_.push_back(std::bit_cast<int64_t>(slot.value->lastLayout().get()));
  const Record& record = slot.value->record();
  if (isView) {
    words_.push_back(2 * impl.storage_offset() + static_cast<int>(slot.value->isIrregular()));
  } else {
    const int widened = record.widenedFrom ? 1 + static_cast<int>(*record.widenedFrom) : 0;
    words_.push_back(widened << 11 | record.gathered << 3 | static_cast<int>(record.weight) << 1 |
                     static_cast<int>(slot.written && slot.value->isMovable()));
  }
}

void CallKey::add(const IValue& value, bool withFloats, bool isScalar) {
  // Learning rates and the like change with every step, and no layout depends on them.
  const bool byValue = withFloats || !isScalar;
  if (value.isInt()) {
    words_.append({1, byValue ? value.toInt() : 0});
  } else if (value.isBool()) {
    words_.append({2, static_cast<int64_t>(value.toBool())});
  } else if (value.isDouble()) {
    words_.append({3, withFloats ? std::bit_cast<int64_t>(value.toDouble()) : 0});
  } else if (value.isList()) {
    words_.append({4, std::ssize(value.toListRef())});
    for (const IValue& element : value.toListRef()) add(element, withFloats, false);
  } else if (value.isString()) {
    words_.append({5, std::ssize(value.toStringRef())});
    words_.append(value.toStringRef().begin(), value.toStringRef().end());
  } else if (value.isDevice()) {
    words_.append({6, static_cast<int64_t>(value.toDevice().type())});
  } else {
    words_.push_back(value.isNone() ? 7 : value.isComplexDouble() ? 8 : 9);
  }
}

size_t CallKey::hash() const {
  size_t hash = 0;
  for (const int64_t word : words_)
    hash = (std::rotl(hash, 5) ^ static_cast<size_t>(word)) * 0x9E3779B97F4A7C15U;
  return hash;
}

int64_t Lifetimes::miss(size_t hash) {
  if (++misses_ % (kLong / 2) == 0) {
    missedEarlier_.swap(missedLately_);
    missedLately_.assign(missedLately_.size(), false);
  }
  const size_t bit = hash >> (std::numeric_limits<size_t>::digits - kHashBits);
  const bool again = missedLately_[bit] || missedEarlier_[bit];
  missedLately_[bit] = true;
  return again ? kLong : kShort;
}

}  // namespace shardwright
