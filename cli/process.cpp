#include "cli/process.h"

#include <glob.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "support/error.h"
#include "support/files.h"

namespace shardwright::cli {
namespace {

using planner::besideFile;
using planner::cat;
using planner::fail;

std::string thisProgram() {
  std::array<char, PATH_MAX> path{};
  if (readlink("/proc/self/exe", path.data(), path.size() - 1) < 0)
    fail("cannot find this program's folder: ", std::strerror(errno));
  return path.data();
}

std::string python() {
  if (const char* chosen = std::getenv("SHARDWRIGHT_PYTHON")) return chosen;
  const std::string beside = besideFile(thisProgram(), "python3");
  return access(beside.c_str(), X_OK) == 0 ? beside : "python3";
}

[[noreturn]] void become(std::vector<std::string> command, const std::vector<std::string>& more,
                         std::string_view remedy) {
  command.insert(command.end(), more.begin(), more.end());
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
  fail("cannot run ", command[0], ": ", std::strerror(errno), ". ", remedy);
}

constexpr std::string_view kPythonRemedy =
    "Set SHARDWRIGHT_PYTHON to a Python that has shardwright installed.";

int memoryFile(const std::string& text) {
  const int file = memfd_create("shardwright", 0);
  if (file < 0 || pwrite(file, text.data(), text.size(), 0) != std::ssize(text)) {
    fail("cannot pass data to Python: ", std::strerror(errno));
  }
  return file;
}

std::string firstMatch(const std::string& folder, std::string_view pattern) {
  std::string escaped;
  for (const char c : folder) escaped += c == '/' ? std::string{c} : std::string{'\\', c};
  glob_t found{};
  std::string path = glob(cat(escaped, pattern).c_str(), 0, nullptr, &found) == 0 ? found.gl_pathv[0] : "";
  globfree(&found);
  return path;
}

}  // namespace

PythonReply askPython(const std::string& module, const planner::Json& request) {
  const int asked = memoryFile(request.dump());
  const int answered = memoryFile("");
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child < 0) fail("cannot start Python: ", std::strerror(errno));
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    become({python(), "-m", module, cat(asked), cat(answered)}, {}, kPythonRemedy);
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFSIGNALED(status))
    fail("the profiler was ended by signal ", WTERMSIG(status), ". Did it run out of memory?");
  if (WEXITSTATUS(status) != 0) return {WEXITSTATUS(status)};
  const std::string reply = planner::readText(cat("/proc/self/fd/", answered));
  if (reply.empty()) return {};
  return {0, planner::Json::parse(reply, "the profiler's readings")};
}

void becomeTorchrun(int ranks, const std::vector<std::string>& arguments) {
  setenv("GLOO_SOCKET_IFNAME", "lo", 0);
  setenv("OMP_NUM_THREADS", "1", 0);  // torchrun's own default, without its warning
  become({python(), "-m", "torch.distributed.run", cat("--nproc-per-node=", ranks), "--rdzv-backend=c10d",
          "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python", thisProgram()},
         arguments, kPythonRemedy);
}

void becomePython(const std::string& module, const std::vector<std::string>& arguments) {
  become({python(), "-m", module}, arguments, kPythonRemedy);
}

void becomeReplay(const std::vector<std::string>& arguments) {
  const std::string folder = besideFile(thisProgram(), "../");
  // In a Python environment, in a `pip install --target` folder, and in a CMake build.
  for (const std::string_view place : {"lib*/python*/*-packages/shardwright", "shardwright", "allocator"}) {
    const std::string path = firstMatch(folder, cat(place, "/shardwright-replay"));
    if (!path.empty()) become({path}, arguments, "Install shardwright again.");
  }
  fail("shardwright-replay is not installed under ", folder, ". Install shardwright again.");
}

}  // namespace shardwright::cli
