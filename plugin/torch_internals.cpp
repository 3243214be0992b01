#include "plugin/torch_internals.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/jit/codegen/fuser/interface.h>

namespace shardwright::internals {

std::optional<GradientEdge> gradientEdgeOf(const at::Tensor& tensor) {
  auto* meta = static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  if (meta == nullptr || (!meta->requires_grad_ && !meta->grad_fn_)) return std::nullopt;
  if (!meta->grad_fn_) return GradientEdge{&meta->hooks_, 0, nullptr};
  return GradientEdge{&meta->grad_fn_->tensor_pre_hooks(), meta->output_nr_, meta->grad_fn_.get()};
}

bool onlyAccumulates(const at::Tensor& leaf) {
  const auto node = torch::autograd::get_current_node();
  const auto* meta = torch::autograd::impl::get_autograd_meta(leaf);
  if (!node || at::GradMode::is_enabled() || !leaf.requires_grad() || meta->hooks_.size() > 1 ||
      meta->post_acc_grad_hooks_ || !node->pre_hooks().empty() || !node->post_hooks().empty())
    return false;
  const auto* wishes = torch::autograd::get_current_graph_task_exec_info();
  if (wishes == nullptr || wishes->empty()) return true;
  const auto wish = wishes->find(node.get());
  return wish != wishes->end() && wish->second.needed_ && !wish->second.captures_;
}

void setHistory(const at::Tensor& tensor, std::unique_ptr<torch::autograd::Node> node) {
  [&]<class Owner>(const Owner& /*like*/) {
    if constexpr (requires(Owner owner) { owner.owner_before(owner); }) {
      // This deleter frees a long chain of nodes without recursion.
      torch::autograd::set_history(tensor, Owner(node.release(), [](auto* own) { deleteNode(own); }));
    } else {
      torch::autograd::set_history(tensor, Owner(std::move(node)));
    }
  }(torch::autograd::Edge().function);
}

bool isInGraphTask() { return torch::autograd::get_current_graph_task_id() >= 0; }

void refuseAccess(c10::StorageImpl& storage, const char* message) {
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void refuseWrites(c10::StorageImpl& storage, void (*raise)(c10::StorageImpl*)) {
  [raise](auto& own) {
    if constexpr (requires { own.clear_materializer(); }) {
      own.set_materializer(raise);
    } else {
      own.set_throw_on_mutable_data_ptr();
    }
  }(storage);
}

void stopScriptFusion() {
  [[maybe_unused]] static const bool done = (torch::jit::overrideCanFuseOnGPU(false), true);
}

torch::autograd::ViewInfo* backwardViewOf(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_view_autograd_meta(tensor);
  if (meta == nullptr || !meta->has_bw_view()) return nullptr;
  return const_cast<torch::autograd::ViewInfo*>(&meta->get_backward_view());
}

}  // namespace shardwright::internals
