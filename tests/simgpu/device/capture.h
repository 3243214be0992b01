// Stream capture. Captured work runs at once, so that shapes and races are known, and its writes are taken
// back when the capture ends. All functions need the machine's lock.
#pragma once

#include <memory>
#include <thread>

#include "tests/simgpu/device/machine.h"

namespace simgpu {

/// What a launch repeats, in the order in which it was captured.
struct Graph {
  std::vector<Node> nodes;
  /// Whatever must last as long as the graph and its executables.
  std::vector<std::shared_ptr<void>> kept;
};

struct Capture {
  uint64_t id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  /// The stream that began it comes first.
  std::vector<Stream*> streams;
  /// The handle that the program gets, and destroys.
  std::shared_ptr<Graph>* graph;
  bool invalidated = false;

  struct Saved {
    const void* address;
    std::vector<char> bytes;
  };
  std::vector<Saved> saved;
  std::map<const void*, size_t> savedLengths;

  /// Remembers what the memory holds before captured work first uses it.
  void save(const Access& access);
  /// Invalidates the capture and throws.
  [[noreturn]] void refuse(cudaError_t code, const std::string& message);
  void requireValid();
};

extern thread_local cudaStreamCaptureMode captureMode;

void beginCapture(Lock& lock, Stream& stream, cudaStreamCaptureMode mode);
/// Leaves the graph's handle in `graph` even if it throws, for the caller to destroy outside the lock.
void endCapture(Lock& lock, Stream& stream, std::shared_ptr<Graph>*& graph);
/// Null once that capture has ended.
Capture* captureNumbered(uint64_t id);

/// For calls that CUDA deems unsafe beside a capture, unless the thread's mode allows them.
void forbidBesideCapture(const char* call);
/// For calls that wait for, or ask about, a stream or a whole device.
void forbidInCapture(const char* call, Stream& stream);
void forbidInCapture(const char* call, int device);

}  // namespace simgpu
