// Runs a module from sw.save_rank with no Python. Start one process for each rank, with RANK, WORLD_SIZE and
// MASTER_ADDR set as torchrun sets them:
//
//   shardwright-run-rank [--cuda] tp=2 model0.pt in.pt out.pt
//
// A module whose name ends in .pt2 is an AOTInductor package. in.pt holds a list of tensors from torch.save,
// and out.pt gets a tuple for torch.load.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <charconv>
#include <fstream>
#include <future>
#include <iostream>
#include <numeric>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "cpp_examples/store_backend.h"
#include "plugin/comm/shared/c10d_backend.h"
#ifdef WITH_NCCL
#include "cpp_examples/nccl_backend.h"
#endif

namespace {

constexpr std::chrono::seconds kTimeout(120);
constexpr int kMaxNumber = 65535;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  TORCH_CHECK(value != nullptr, name, " is not set. Set RANK, WORLD_SIZE and MASTER_ADDR as torchrun does.");
  return value;
}

int number(const std::string& digits, const std::string& what, int least, int most) {
  int value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  TORCH_CHECK(error == std::errc() && end == digits.data() + digits.size() && value >= least && value <= most,
              what, " is '", digits, "'. Give a whole number from ", least, " to ", most, ".");
  return value;
}

std::string messageOf(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  return own != nullptr ? own->what_without_backtrace() : error.what();
}

struct Job {
  int size = number(variable("WORLD_SIZE"), "WORLD_SIZE", 1, kMaxNumber);
  int rank = number(variable("RANK"), "RANK", 0, size - 1);
  at::Device device = at::kCPU;
  std::vector<std::string> axes;
  std::vector<int64_t> sizes;
  c10::intrusive_ptr<c10d::Store> store;
  std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> groups;

  explicit Job(const std::string& mesh) {
    std::istringstream words(mesh);
    double ranks = 1;
    for (std::string word; std::getline(words, word, ',');) {
      const size_t equals = word.find('=');
      TORCH_CHECK(equals != std::string::npos, "'", mesh, "' is no mesh. Write it like dp=2,tp=4.");
      axes.push_back(word.substr(0, equals));
      sizes.push_back(number(word.substr(equals + 1), "the size of " + axes.back(), 1, kMaxNumber));
      ranks *= static_cast<double>(sizes.back());
    }
    TORCH_CHECK(ranks == size, "the mesh ", mesh, " has ", ranks, " ranks, but WORLD_SIZE is ", size,
                ". Change one.");
  }

  // Makes a process group for each axis, and tells the plugin about them.
  void join(bool onGpus) {
    c10d::TCPStoreOptions options;
    options.port = std::getenv("MASTER_PORT") != nullptr
                       ? number(variable("MASTER_PORT"), "MASTER_PORT", 1, kMaxNumber)
                       : 29500;
    options.isServer = rank == 0;
    options.numWorkers = size;
    options.timeout = kTimeout;
    store = c10::make_intrusive<c10d::TCPStore>(variable("MASTER_ADDR"), options);
    if (onGpus) together("gpu/", [&] { selectGpu(); });

    std::vector<int64_t> coordinates, members(size);
    std::iota(members.begin(), members.end(), 0);
    std::vector<std::string> names;
    int64_t stride = size;
    for (size_t a = 0; a < axes.size(); ++a) {
      stride /= sizes[a];
      const int64_t place = coordinates.emplace_back(rank / stride % sizes[a]);
      const std::string& name = names.emplace_back(c10::str(axes[a], "@", rank - place * stride));
      const auto own = c10::make_intrusive<c10d::PrefixStore>(name, store);
      const auto& group = groups.emplace_back(c10::make_intrusive<c10d::ProcessGroup>(own, place, sizes[a]));
      shardwright::useSharedMemory(*group, c10::make_intrusive<StoreBackend>(own, place, sizes[a], kTimeout));
#ifdef WITH_NCCL
      if (onGpus)
        group->setBackend(at::kCUDA, c10d::ProcessGroup::NCCL,
                          c10::make_intrusive<NcclBackend>(*own, place, sizes[a]));
#endif
      c10d::register_process_group(name, group);
    }
    torch::jit::Stack arguments{axes, sizes, coordinates, names, members, onGpus ? "cuda" : "cpu"};
    c10::Dispatcher::singleton().findSchemaOrThrow("shardwright::define_mesh", "").callBoxed(arguments);
  }

  void selectGpu() {
#ifdef WITH_NCCL
    const bool isNamed = std::getenv("LOCAL_RANK") != nullptr;
    device = takeGpu(isNamed ? number(variable("LOCAL_RANK"), "LOCAL_RANK", 0, kMaxNumber) : rank);
#else
    TORCH_CHECK(false, "this program has no NCCL. Build it with a CUDA torch, a CUDA toolkit and nccl.h.");
#endif
  }

  // Every rank learns of any rank's failure, rather than waiting for it in a collective.
  void together(const std::string& stage, const std::function<void()>& work) const {
    std::string failure;
    try {
      work();
    } catch (const std::exception& error) {
      failure = c10::str("rank ", rank, " cannot start: ", messageOf(error));
    }
    store->set(c10::str(stage, rank), failure);
    for (int other = 0; other < size && failure.empty(); ++other)
      failure = store->get_to_str(c10::str(stage, other));
    if (!failure.empty()) leave();
    TORCH_CHECK(failure.empty(), failure);
  }

  // The store lives in rank 0, which must therefore be the last to go.
  void leave() const {
    store->set(c10::str("left/", rank), std::vector<uint8_t>{1});
    for (int other = 1; rank == 0 && other < size; ++other) store->get(c10::str("left/", other));
  }
};

std::vector<at::Tensor> readTensors(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read ", path, ". Give the path of a list of tensors from torch.save.");
  const c10::IValue loaded =
      torch::jit::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {}));
  TORCH_CHECK(loaded.isList() && std::ranges::all_of(loaded.toListRef(), &c10::IValue::isTensor), path,
              " holds no list of tensors. Write it with torch.save([x], path).");
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& element : loaded.toListRef()) tensors.push_back(element.toTensor());
  return tensors;
}

// NCCL would wait for ever for a rank that has ended, and no exception can end that wait.
void withinTimeout(const std::function<void()>& work) {
  std::future<void> watchdog;
  std::promise<void> done;
  watchdog = std::async(std::launch::async, [ended = done.get_future()] {
    if (ended.wait_for(kTimeout) == std::future_status::ready) return;
    std::cerr << "shardwright-run-rank: no result in " << kTimeout.count()
              << " s. See if another rank failed.\n";
    std::_Exit(1);
  });
  work();
}

using Module = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

Module loadModule(const std::string& path) {
  if (path.ends_with(".pt2"))
    return [package = std::make_shared<torch::inductor::AOTIModelPackageLoader>(path)](const auto& inputs) {
      return package->run(inputs);
    };
  return [script = torch::jit::load(path)](const auto& inputs) mutable {
    return script.forward({inputs}).toTensorVector();
  };
}

void run(bool onGpus, const std::vector<std::string>& words) {
  Job job(words[0]);
  const auto step = [&](const std::function<void()>& work) { onGpus ? withinTimeout(work) : work(); };
  step([&] { job.join(onGpus); });
  std::vector<at::Tensor> inputs;
  Module module;
  job.together("files/", [&] {
    inputs = readTensors(words[2]);
    for (at::Tensor& input : inputs) input = input.to(job.device);
    module = loadModule(words[1]);
  });
  std::vector<c10::IValue> outputs;
  step([&] {
    for (const at::Tensor& output : module(inputs)) outputs.emplace_back(output.cpu());
  });
  // torch.load reads a tuple without being told to trust the file.
  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(std::move(outputs)));
  job.leave();
  std::ofstream file(words[3], std::ios::binary);
  TORCH_CHECK(file.write(bytes.data(), std::ssize(bytes)).flush(), "cannot write ", words[3],
              ". Give another path.");
}

}  // namespace

int main(int count, char** words) {
  try {
    const bool onGpus = count > 1 && std::string_view(words[1]) == "--cuda";
    TORCH_CHECK(count == (onGpus ? 6 : 5), "give four arguments: [--cuda] MESH MODULE INPUTS OUTPUTS");
    run(onGpus, {words + count - 4, words + count});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "shardwright-run-rank: " << messageOf(error) << "\n";
  }
  return 1;
}
