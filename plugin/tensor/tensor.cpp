#include "plugin/tensor/tensor.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/variable.h>

#include "plugin/layout/notation.h"

namespace shardwright {
namespace {

constexpr const char* kNoPointer =
    "[shardwright] a sharded tensor has no data pointer. Wrap code that takes raw pointers in sw.local_map, "
    "or pass it sw.local(x) or sw.full(x). To write a model to disk, use sw.save or sw.save_pretrained.";

// Dynamo needs a storage to trace a tensor. This one holds no data and throws when read. But autograd reads
// the pointer of a gradient that passes between streams, so wherever that may happen it reads as null.
c10::Storage hollowStorage(const Value& value, const Tensor& piece) {
  const size_t bytes = at::detail::computeStorageNbytes(value.lastLayout()->shape(), value.strides(),
                                                        piece.element_size(), value.offset());
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, piece.device()));
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  streams::current(piece.device()) && (streams::severalInUse() || inBackward())
      ? internals::refuseWrites(impl, [](c10::StorageImpl*) { TORCH_CHECK(false, kNoPointer); })
      : internals::refuseAccess(impl, kNoPointer);
  return storage;
}

}  // namespace

Piece pieceOn(const Tensor& tensor, const Mesh& mesh) {
  return isSharded(tensor) ? valueOf(tensor).piece() : Piece{tensor, Layout::whole(mesh, tensor.sizes())};
}

const Mesh& meshOf(const Call& call) {
  const Mesh* mesh = nullptr;
  for (const IValue& value : call.args)
    forEachTensor(value, [&](const Tensor& tensor, int) {
      if (isSharded(tensor)) mesh = &valueOf(tensor).lastLayout()->mesh();
    });
  TORCH_INTERNAL_ASSERT(mesh != nullptr);
  return *mesh;
}

Tensor wrap(ValuePtr value, const Tensor* base) {
  const Tensor& piece = value->piece().data;
  if (!value->isRoot() && value->record().residence) offload::noteView(value);
  const auto backend = piece.key_set().highestBackendKey();
  if (backend == c10::BackendComponent::CUDABit) internals::stopScriptFusion();
  // The Meta bit makes at::isTensorSubclassLike true, so that PyTorch's formulas avoid raw data.
  const auto keys = c10::DispatchKeySet({kShardedKey, kFirstUseKey, c10::DispatchKey::Dense}) |
                    c10::DispatchKeySet(backend) | c10::DispatchKeySet(c10::BackendComponent::MetaBit) |
                    c10::getAutocastRelatedKeySetFromBackend(backend);
  // A view is an inference tensor when its base is, whatever the current mode.
  std::optional<c10::InferenceMode> mode;
  if (base != nullptr && base->is_inference() != c10::InferenceMode::is_enabled())
    mode.emplace(base->is_inference());

  c10::Storage storage = base != nullptr ? base->storage() : hollowStorage(*value, piece);
  auto impl = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, piece.dtype());
  impl->set_sizes_and_strides(at::IntArrayRef(value->lastLayout()->shape()), value->strides(),
                              value->offset());
  if (piece.is_conj()) impl->_set_conj(true);
  if (piece.is_neg()) impl->_set_neg(true);
  impl->set_backend_meta(std::move(value));
  return Tensor(std::move(impl));
}

Tensor wrap(const Tensor& piece, const LayoutPtr& layout, at::IntArrayRef order) {
  TORCH_INTERNAL_ASSERT(piece.sizes() == at::IntArrayRef(layout->localShape()), piece.sizes(),
                        " is no piece of ", shapeText(*layout));
  const at::DimVector strides = denseStrides(layout->shape(), order);
  return wrap(c10::make_intrusive<Value>(Piece{inOrder(piece, strides), layout}, strides, 0));
}

Tensor wrapWhole(Tensor data, const Mesh& mesh) {
  const at::DimVector strides(data.strides());
  const int64_t offset = data.storage_offset();
  LayoutPtr layout = Layout::whole(mesh, data.sizes());
  return wrap(c10::make_intrusive<Value>(Piece{std::move(data), std::move(layout)}, strides, offset));
}

void rebind(const Tensor& tensor, const Tensor& other) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(other.storage());
  impl.set_sizes_and_strides(other.sizes(), other.strides(), other.storage_offset());
  impl.set_backend_meta(share(valueOf(other)));
  // A view's operators no longer lead to it, so autograd must go by its strides, as on one device.
  if (auto* view = internals::backwardViewOf(tensor); view != nullptr && readsAlike(tensor, view->base_))
    view->view_fn_.reset();
}

std::string describe(const Tensor& tensor) {
  const std::string dtype(c10::getDtypeNames(tensor.scalar_type()).first);
  return dtype + (isSharded(tensor) ? shapeText(*valueOf(tensor).layout()) : shapeText(tensor.sizes().vec()));
}

}  // namespace shardwright
