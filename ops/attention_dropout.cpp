// Dropout inside CUDA's attention kernels, on a piece.
//
// Flash and efficient attention give each head of each row of the batch a stretch of the generator's
// sequence, in row-major order. So a piece that is one run of these gets one device's mask by starting
// further on. Any other piece starts at a far place of its own. Either way the generator ends where one
// device's would.
#include <ATen/Context.h>
#include <torch/library.h>

#include "ops/attention.h"

namespace shardwright {
namespace {

// A generator's offset is a multiple of this.
constexpr int64_t kWords = 4;
constexpr int64_t kFlashWordsPerHead = 32;

std::string shiftedName(const std::string& name) { return "shardwright::" + name + "_shifted"; }

// The kernel as an operator that also moves the generator, so that a recorded graph does too. Its last two
// arguments are how far on the kernel starts, and how far on the generator ends.
void runShifted(const c10::OperatorHandle& op, Stack* stack) {
  const int64_t advance = torch::jit::pop(*stack).toInt(), skip = torch::jit::pop(*stack).toInt();
  const std::string name = baseName(op);
  const auto kernel = c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + name.substr(0, name.rfind('_'))).c_str(), "");
  const Tensor query = torch::jit::peek(*stack, 0, kernel.schema().arguments().size()).toTensor();
  if (!query.is_cuda()) return kernel.callBoxed(stack);
  at::Generator generator = at::globalContext().defaultGenerator(query.device());
  const uint64_t start = generator.get_offset();
  const auto seek = [&](int64_t words) {
    const std::lock_guard lock(generator.mutex());
    generator.set_offset(start + words);
  };
  seek(skip);
  try {
    kernel.callBoxed(stack);
  } catch (...) {
    seek(0);
    throw;
  }
  seek(advance);
}

// One row and one head of zeros, for a rank that has none but must move its generator too.
Call onZeros(Call call) {
  for (const char* name : {"query", "key", "value"})
    call[name] =
        call.tensor(name).new_zeros({1, 1, call.tensor(name).size(kSequence), call.tensor(name).size(3)});
  return call.given("attn_bias") ? call.with("attn_bias", IValue()) : call;
}

}  // namespace

Stack attendWithDropout(const Local& local, Dim batch, Dim head) {
  const Tensor query = local.tensor("query");
  const IndexSet rows = local.indices(batch, local.mesh.here()),
                 heads = local.indices(head, local.mesh.here());
  const int64_t allRows = local.rule.allFactors()[batch.factor].size,
                allHeads = local.rule.allFactors()[head.factor].size;
  const int64_t shares = local.rule.operands()[0].shape[kHead] / allHeads;
  const int64_t wordsPerHead = isAttentionKernel(local.op, "flash")
                                   ? kFlashWordsPerHead
                                   : query.size(kSequence) * local.tensor("key").size(kSequence);
  const int64_t first = (rows.hull().begin * allHeads + heads.hull().begin) * shares;
  const bool isRun = rows.ranges().size() == 1 && heads.ranges().size() == 1 &&
                     (rows.size() == 1 || heads.size() == allHeads);
  int64_t skip = first * wordsPerHead;
  // How cuDNN numbers its draws is not published.
  if (!isRun || skip % kWords != 0 || isAttentionKernel(local.op, "cudnn"))
    skip = static_cast<int64_t>(c10::twang_mix64(first + 1) >> 4U) * kWords;

  Call shifted = query.numel() > 0 ? Call(local) : onZeros(local);
  shifted.op = c10::Dispatcher::singleton().findSchemaOrThrow(shiftedName(baseName(local.op)).c_str(), "");
  shifted.args.emplace_back(skip);
  shifted.args.emplace_back(ceilDiv(allRows * allHeads * shares * wordsPerHead, kWords) * kWords);
  Stack results = shifted.run();
  for (size_t k = 0; k < 2 && query.numel() == 0; ++k)
    mapTensors(results[k], [&](const Tensor& result) {
      Shape sizes = result.sizes().vec();
      std::copy_n(query.sizes().begin(), 2, sizes.begin());
      return result.new_empty(sizes);
    });
  return results;
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  for (const std::string kind : {"flash", "efficient", "cudnn"}) {
    const std::string name = "_scaled_dot_product_" + kind + "_attention";
    std::string schema =
        c10::str(c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), "").schema());
    schema.insert(schema.find(") -> "), ", int skip=0, int advance=0");
    m.def(torch::schema((shiftedName(name) + schema.substr(schema.find('('))).c_str()),
          {at::Tag::nondeterministic_seeded});
    m.impl(shiftedName(name).c_str(),
           torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                           torch::CppFunction::makeFromBoxedFunction<&runShifted>()));
  }
}

}  // namespace shardwright
