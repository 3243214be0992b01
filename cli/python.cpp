#include "cli/python.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "support/files.h"

namespace shardwright::cli {
namespace {

std::string findPython() {
  if (const char* chosen = std::getenv("SHARDWRIGHT_PYTHON")) return chosen;
  const auto beside = std::filesystem::read_symlink("/proc/self/exe").replace_filename("python3");
  return exists(beside) ? beside : "python3";
}

// As `-m`, but without the working folder in the path: it may be a download, with Python files of its own.
constexpr const char* kRunModule =
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)";

[[noreturn]] void execPython(std::vector<std::string> command, const std::vector<std::string>& arguments) {
  command.insert(command.begin(), findPython());
  command.insert(command.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
  support::fail("cannot run ", command[0], ": ", std::strerror(errno),
                ". Set SHARDWRIGHT_PYTHON to a Python that has shardwright installed.");
}

}  // namespace

void becomePython(const std::string& module, const std::vector<std::string>& arguments) {
  execPython({"-m", module}, arguments);
}

bool readFromPython(const std::string& module, const std::vector<std::string>& arguments,
                    const std::function<void(std::FILE*)>& read) {
  std::array<int, 2> ends{};
  const pid_t child = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0) support::fail("cannot start Python: ", std::strerror(errno));
  if (child == 0) {
    dup2(ends[1], STDOUT_FILENO);
    execPython({"-c", kRunModule, module}, arguments);
  }
  close(ends[1]);
  std::exception_ptr complaint;
  try {
    read(support::File(fdopen(ends[0], "r")).get());
  } catch (const support::Error&) {
    complaint = std::current_exception();
  }
  int status = 0;
  waitpid(child, &status, 0);
  // SIGPIPE only means that `read` gave up first.
  if (WIFSIGNALED(status) && WTERMSIG(status) != SIGPIPE)
    support::fail("Python was ended by signal ", WTERMSIG(status), ". Did it run out of memory?");
  if (WIFEXITED(status) && WEXITSTATUS(status) != 0) return false;
  if (complaint) std::rethrow_exception(complaint);
  return true;
}

}  // namespace shardwright::cli
