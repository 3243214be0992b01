// Replaces ATen's CUDA kernels with its CPU kernels, run on aliases of the same memory, under CUDA's rules.
// python/simgpu/routing.py decides which operators, and with which traits.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <cstring>

#include "tests/simgpu/operators/draws.h"
#include "tests/simgpu/operators/twins.h"

namespace simgpu {
namespace {

using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

struct Traits {
  bool sameDevice, anyDevice, synchronizes, indexes, floatingOnly, overLists, matchingLists, copies;
  /// Results that the CUDA kernel leaves on the CPU.
  std::vector<int64_t> hostResults;
  /// Parts of the CPU's messages for faults in values, which on a GPU end in a device-side assert.
  std::vector<std::string> assertions;
  /// Runs instead of the CPU's kernel.
  std::optional<OperatorHandle> substitute;
};

struct Operand {
  Tensor tensor;
  const c10::Argument* formal;
  bool listed;

  bool isWritten() const { return formal->alias_info() != nullptr && formal->alias_info()->isWrite(); }
};

template <class Change>
IValue mapTensors(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList() || std::ranges::none_of(value.toListRef(), &IValue::isTensor)) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t k = 0; k < list.size(); ++k) list.set(k, mapTensors(list.get(k), change));
  return list;
}

std::vector<Tensor> tensorsIn(const Stack& values) {
  std::vector<Tensor> tensors;
  for (const IValue& value : values)
    mapTensors(value, [&](const Tensor& t) { return tensors.emplace_back(t); });
  return tensors;
}

/// A CPU generator whose numbers depend only on the seed and offset of the CUDA one, which moves on.
at::Generator hostGenerator(const IValue& given) {
  const auto [seed, offset] = Draws::reserve(given.toOptional<at::Generator>(), 4);
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  return at::detail::createCPUGenerator((seed * kOdd + offset) * kOdd >> 32);
}

/// What the multi-tensor kernels need: one device, one dtype in each list, and equal dense layouts.
bool listsMatch(const c10::FunctionSchema& schema, const Stack& arguments, bool oneDtype) {
  c10::ArrayRef<IValue> first;
  for (size_t k = 0; k < arguments.size(); ++k) {
    if (!arguments[k].isTensorList() || schema.arguments()[k].name() == "state_steps") continue;
    const c10::ArrayRef<IValue> list = arguments[k].toListRef();
    if (first.empty()) first = list;
    if (list.size() != first.size() && !list.empty()) return false;
    for (size_t at = 0; at < list.size(); ++at) {
      const Tensor &tensor = list[at].toTensor(), &peer = first[at].toTensor();
      if (tensor.device() != first[0].toTensor().device() || !tensor.is_non_overlapping_and_dense() ||
          tensor.dtype() != (oneDtype ? first : list)[0].toTensor().dtype() || tensor.sizes() != peer.sizes())
        return false;
      for (int64_t d = 0; d < tensor.dim(); ++d)
        if (tensor.size(d) > 1 && tensor.stride(d) != peer.stride(d)) return false;
    }
  }
  return !first.empty() && first[0].toTensor().is_cuda();
}

class Played final : public c10::OperatorKernel {
 public:
  Played(std::string name, Traits traits) : name_(std::move(name)), traits_(std::move(traits)) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet, Stack* stack) const {
    const c10::FunctionSchema& schema = op.schema();
    Stack arguments(stack->end() - std::ssize(schema.arguments()), stack->end());
    if (traits_.overLists && !listsMatch(schema, arguments, name_ != "_foreach_copy_"))
      return op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
    TORCH_CHECK(!traits_.matchingLists || listsMatch(schema, arguments, false), name_,
                ": params, grads and their states must have same dtype, device, and layout");
    if (name_ == "copy_" && copiesBetweenDevices(arguments)) {
      torch::jit::drop(*stack, 2);
      return;
    }
    torch::jit::drop(*stack, arguments.size());
    try {
      for (IValue& result : play(op, arguments)) stack->push_back(std::move(result));
    } catch (const Error& error) {
      TORCH_CHECK(false, "CUDA error: ", error.what());
    }
  }

 private:
  Stack play(const OperatorHandle& op, const Stack& arguments) const {
    const c10::FunctionSchema& schema = op.schema();
    std::vector<Operand> operands;
    for (size_t k = 0; k < arguments.size(); ++k)
      mapTensors(arguments[k], [&](const Tensor& tensor) {
        return operands.emplace_back(Operand{tensor, &schema.arguments()[k], arguments[k].isList()}).tensor;
      });
    const c10::cuda::CUDAGuard guard(deviceOf(operands, arguments));
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    check(operands, stream.device());

    std::vector<Access> accesses;
    for (const Operand& operand : operands)
      if (operand.tensor.is_cuda()) accesses.push_back(accessTo(operand.tensor, operand.isWritten()));
    launch(stream, name_, accesses);
    countLaunch(operands);
    if (synchronizes(schema, arguments, operands)) c10::cuda::stream_synchronize(stream);

    Twins twins(stream.device(), name_);
    const Draws draws;
    const Stack results = runOnHost(op, twinsOf(arguments, twins));

    for (const Operand& operand : operands) {
      if (!operand.isWritten() || !operand.tensor.is_cuda()) continue;
      twins.followResize(operand.tensor);
      if (traits_.overLists) operand.tensor.unsafeGetTensorImpl()->bump_version();
    }
    Stack uploaded;
    for (const IValue& result : results) {
      const bool stays = std::ranges::count(traits_.hostResults, std::ssize(uploaded)) > 0;
      uploaded.push_back(stays ? result
                               : mapTensors(result, [&](const Tensor& t) { return twins.onDevice(t); }));
    }
    if (traits_.copies || packsWithAScale(operands)) count("bytes.copied", bytesWritten(operands, uploaded));
    if (isCapturing(stream)) addNode(stream, nodeFor(op, arguments, operands, uploaded, draws.states()));
    return uploaded;
  }

  static Stack twinsOf(Stack values, Twins& twins) {
    for (IValue& value : values) {
      value = mapTensors(value, [&](const Tensor& tensor) { return twins.onHost(tensor); });
      if (value.isDevice()) value = c10::Device(at::kCPU);
    }
    return values;
  }

  /// Like a graph's kernel, it holds addresses and the values of the host's scalars, and keeps no memory.
  Node nodeFor(const OperatorHandle& op, Stack arguments, const std::vector<Operand>& operands,
               const Stack& results, const Draws::States& states) const {
    const c10::Device device(at::kCUDA, c10::cuda::current_device());
    std::vector<Access> accesses;
    for (const Operand& operand : operands)
      if (operand.tensor.is_cuda()) accesses.push_back(accessTo(operand.tensor, operand.isWritten()));
    std::vector<Access> places;  // One for each result. It is written if it is new, and on the device.
    for (const Tensor& result : tensorsIn(results)) {
      const auto holds = [&](const Operand& operand) { return operand.tensor.is_alias_of(result); };
      places.push_back(accessTo(result, result.is_cuda() && std::ranges::none_of(operands, holds)));
      if (places.back().writes) accesses.push_back(places.back());
    }
    for (IValue& argument : arguments)
      argument = mapTensors(argument, [](const Tensor& t) { return t.is_cpu() ? t.detach().clone() : t; });
    Twins twins(device, name_);
    return [=, this, given = twinsOf(std::move(arguments), twins)](cudaStream_t stream) {
      launch(stream, name_, accesses);
      const Draws draws(states);
      const std::vector<Tensor> computed = tensorsIn(runOnHost(op, given));
      for (size_t k = 0; k < places.size(); ++k)
        if (places[k].writes && places[k].bytes > 0)
          std::memcpy(hostAddress(places[k].address), computed.at(k).const_data_ptr(), places[k].bytes);
    };
  }

  /// How DDP copies a gradient into its bucket.
  bool packsWithAScale(const std::vector<Operand>& operands) const {
    if (name_ != "mul" || operands.size() != 3 || operands[0].tensor.is_cpu() == operands[1].tensor.is_cpu())
      return false;
    const Tensor& source = operands[operands[0].tensor.is_cpu()].tensor;
    return source.const_data_ptr() != operands[2].tensor.const_data_ptr();
  }

  static size_t bytesWritten(const std::vector<Operand>& operands, const Stack& results) {
    if (!results.empty()) return results[0].toTensor().nbytes();
    size_t bytes = 0;
    for (const Operand& operand : operands) bytes += operand.isWritten() ? operand.tensor.nbytes() : 0;
    return bytes;
  }

  // PyTorch's own code makes the copies that cudaMemcpyAsync can, and comes back here for the rest.
  static bool copiesBetweenDevices(Stack& arguments) {
    Tensor &to = arguments[0].toTensor(), from = arguments[1].toTensor();
    if (to.device() == from.device()) return false;
    if (to.is_cuda() && from.is_cuda()) {
      from = from.to(to.scalar_type()).expand(to.sizes()).contiguous();
      if (!to.is_contiguous()) return to.copy_(from.to(to.device())), true;
    }
    return at::native::copy_(to, from, arguments[2].toBool()), true;
  }

  static c10::Device deviceOf(const std::vector<Operand>& operands, const Stack& arguments) {
    for (const Operand& operand : operands)
      if (operand.tensor.is_cuda()) return operand.tensor.device();
    for (const IValue& argument : arguments)
      if (argument.isDevice()) return argument.toDevice();
    return at::kCUDA;
  }

  bool mayBeOnHost(const Operand& operand) const {
    if (traits_.sameDevice) return operand.formal->kwarg_only() && !operand.formal->is_out();
    if (operand.listed) return traits_.indexes;
    return traits_.anyDevice || traits_.overLists || (operand.tensor.dim() == 0 && !operand.isWritten());
  }

  void check(const std::vector<Operand>& operands, c10::Device device) const {
    for (const Operand& operand : operands) {
      const Tensor& tensor = operand.tensor;
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && mayBeOnHost(operand)),
                  "Expected all tensors to be on the same device, but found at least two devices, ", device,
                  " and ", tensor.device(), "! (argument ", operand.formal->name(), " of ", name_, ")");
      TORCH_CHECK_NOT_IMPLEMENTED(
          !traits_.floatingOnly || tensor.is_floating_point() || tensor.is_complex() ||
              std::ranges::any_of(operands, [](auto& o) { return o.tensor.numel() == 0; }),
          "\"", name_, "_cuda\" not implemented for '", tensor.scalar_type(), "'");
    }
  }

  void countLaunch(const std::vector<Operand>& operands) const {
    if (!operands.empty() && std::ranges::all_of(operands, [](auto& o) { return o.tensor.numel() == 0; }))
      return;
    count("kernel." + name_);
    if (name_ == "copy_") count("bytes.kernel.copy_", operands[0].tensor.nbytes());
  }

  /// Whether the CUDA kernel would read a size or a value back, or send an index from pageable memory.
  bool synchronizes(const c10::FunctionSchema& schema, const Stack& arguments,
                    const std::vector<Operand>& operands) const {
    if (const auto size = schema.argumentIndexWithName("output_size"); size && !arguments[*size].isNone())
      return false;
    if (!traits_.indexes) return traits_.synchronizes;
    const auto isMask = [](const Tensor& t) {
      return t.scalar_type() == at::kBool || t.scalar_type() == at::kByte;
    };
    const bool fills = operands.size() == 3 && isMask(operands[1].tensor) && operands[1].tensor.is_cuda() &&
                       !operands[2].listed && operands[2].tensor.is_cpu();
    return !fills && std::ranges::any_of(operands, [&](const Operand& operand) {
      return operand.tensor.is_cpu() || (operand.listed && isMask(operand.tensor));
    });
  }

  // Out of sight of autograd, autocast, modes, recorders and the profiler, as a kernel is.
  Stack runOnHost(const OperatorHandle& op, Stack stack) const {
    if (const auto at = op.schema().argumentIndexWithName("generator"); at && !traits_.substitute)
      stack[*at] = hostGenerator(stack[*at]);
    const c10::impl::ForceDispatchKeyGuard keys(
        c10::default_included_set,
        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    const at::DisableRecordFunctionGuard unprofiled;
    try {
      traits_.substitute.value_or(op).redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
    } catch (const c10::Error& error) {
      const std::string& message = error.msg();
      const auto matches = [&](const std::string& part) { return message.find(part) != std::string::npos; };
      if (matches("Dimension out of range") || std::ranges::none_of(traits_.assertions, matches)) throw;
      const std::string fault = "device-side assert triggered in " + name_ + ": " + message;
      report(fault);
      throw Error(cudaErrorAssert, fault);
    }
    return stack;
  }

  std::string name_;
  Traits traits_;
};

/// The operators that have a kernel of their own for CUDA, as "name" or "name.overload".
std::vector<std::string> cudaOperators(bool withHostKernel) {
  std::vector<std::string> names;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && name.getNamespace() == "aten" && op->hasKernelForDispatchKey(DispatchKey::CUDA) &&
        op->hasComputedKernelForDispatchKey(DispatchKey::CPU) == withHostKernel)
      names.push_back(c10::toString(name).substr(std::strlen("aten::")));
  }
  return names;
}

void route(const std::string& name, const std::vector<std::string>& words, std::vector<int64_t> hostResults,
           std::vector<std::string> assertions) {
  const size_t dot = name.find('.');
  const std::string base = name.substr(0, dot),
                    overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  const auto has = [&](const char* word) { return std::ranges::count(words, word) > 0; };
  Traits traits{.sameDevice = has("same_device"),
                .anyDevice = has("any_device"),
                .synchronizes = has("synchronizes"),
                .indexes = has("indexes"),
                .floatingOnly = has("floating_only"),
                .overLists = has("over_lists"),
                .matchingLists = has("matching_lists"),
                .copies = has("copies"),
                .hostResults = std::move(hostResults),
                .assertions = std::move(assertions),
                .substitute = c10::Dispatcher::singleton().findSchema({"simgpu_kernels::" + base, overload})};
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Played>(base, std::move(traits)));
  static auto* const registrations = new std::vector<c10::RegistrationHandleRAII>;
  registrations->push_back(c10::Dispatcher::singleton().registerImpl(
      {"aten::" + base, overload}, DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr, "simgpu"));
}

TORCH_LIBRARY(simgpu, m) {
  m.def("cuda_operators(bool with_host_kernel) -> str[]", cudaOperators);
  m.def("route(str name, str[] traits, int[] host_results, str[] assertions) -> ()", route);
  m.def("hold_generator(bool holds) -> ()", Draws::hold);
  m.def("reserve(Generator? generator, int words) -> (int, int)",
        [](const std::optional<at::Generator>& generator, int64_t words) {
          return std::tuple<int64_t, int64_t>(Draws::reserve(generator, words));
        });
}

}  // namespace
}  // namespace simgpu
