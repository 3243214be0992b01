// Dropout inside CUDA's attention kernels, on a piece.
//
// The kernels give each head of each row of the batch a stretch of the generator's sequence, in row-major
// order. Here each piece gets as many stretches, after those of the pieces before it. No two pieces then
// share a number, and in flash and efficient attention one that is a run of the whole gets one device's mask.
#include <ATen/Context.h>

#include "ops/attention/attention.h"
#include "plugin/comm/streams.h"

namespace shardwright {
namespace {

// A generator's offset is a multiple of this.
constexpr int64_t kWords = 4;
constexpr int64_t kFlashWordsPerHead = 32;

std::string shiftedName(const std::string& name) { return "shardwright::" + name + "_shifted"; }

// Moves the generator on, and returns where it was. In a CUDA graph that counts from the graph's start.
template <class Generator>
int64_t skipWords(Generator generator, int64_t words) {
  const std::lock_guard lock(generator.mutex());
  if (!streams::isCapturing(generator.device())) {
    const uint64_t before = generator.get_offset();
    generator.set_offset(before + words);
    return static_cast<int64_t>(before);
  }
  if constexpr (requires { generator.philox_state(words); }) {
    return *std::get<2>(generator.philox_state(words)).template const_data_ptr<int64_t>();
  } else {
    refuse(
        "this torch cannot capture split attention with dropout in a CUDA graph. Set the attention's "
        "dropout to 0, or use a newer torch.");
  }
}

// The kernel as an operator that also moves the generator, so that a recorded graph does too. Its last two
// arguments are how far on the kernel starts, and how far on the generator ends.
void runShifted(const c10::OperatorHandle& op, Stack* stack) {
  const int64_t advance = torch::jit::pop(*stack).toInt(), skip = torch::jit::pop(*stack).toInt();
  const std::string name = baseName(op);
  const auto kernel = c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + name.substr(0, name.rfind('_'))).c_str(), "");
  const Tensor query = torch::jit::peek(*stack, 0, kernel.schema().arguments().size()).toTensor();
  if (!query.is_cuda()) return kernel.callBoxed(stack);
  const at::Generator generator = at::globalContext().defaultGenerator(query.device());
  const int64_t end = skipWords(generator, skip) + advance;
  kernel.callBoxed(stack);
  skipWords(generator, end - skipWords(generator, 0));
}

// How many indices of the dim lie in the pieces that begin before this rank's.
int64_t heldBefore(const Local& local, Dim dim, const IndexSet& own) {
  std::vector<int> axes;
  bool inRuns = true;
  for (int a = 0; a < local.mesh.rank(); ++a) {
    if (local.factors[a].dim != dim.factor) continue;
    const Split& split = local.factors[a].split;
    axes.push_back(a);
    inRuns &= split == Split::chunk(split.size(), local.mesh.axes[a].size);
  }
  if (inRuns) return own.hull().begin;
  int64_t count = 0;
  for (const Coordinates& at : local.mesh.around(axes))
    if (const IndexSet other = local.indices(dim, at); other.hull().begin < own.hull().begin)
      count += other.size();
  return count;
}

}  // namespace

Stack attendWithDropout(const Local& local, Dim batch, Dim head) {
  const Tensor query = local.tensor("query");
  const IndexSet rows = local.indices(batch, local.mesh.here()),
                 heads = local.indices(head, local.mesh.here());
  const int64_t allRows = local.rule.allFactors()[batch.factor].size,
                allHeads = local.rule.allFactors()[head.factor].size;
  const int64_t shares = local.rule.operands()[0].shape[kHead] / allHeads;
  int64_t words = shares * (isAttentionKernel(local.op, "flash")
                                ? kFlashWordsPerHead
                                : query.size(kSequence) * local.tensor("key").size(kSequence));
  // Every piece must begin where a generator can.
  const bool splitsHeads = std::ranges::count(local.factors, head.factor, &Placement::dim) > 0;
  if ((splitsHeads ? words : allHeads * words) % kWords != 0) words = ceilDiv(words, kWords) * kWords;
  const int64_t before = query.numel() == 0 ? 0
                                            : heldBefore(local, batch, rows) * allHeads +
                                                  rows.size() * heldBefore(local, head, heads);

  // A rank without a row or a head must move its generator too.
  Call shifted = query.numel() > 0 ? Call(local) : onZeros(local);
  shifted.op = c10::Dispatcher::singleton().findSchemaOrThrow(shiftedName(baseName(local.op)).c_str(), "");
  shifted.args.emplace_back(before * words);
  shifted.args.emplace_back(allRows * allHeads * words);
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
