// How the functions of the CUDA runtime answer and fail.
#pragma once

#include "tests/simgpu/device/machine.h"

namespace simgpu::runtime {

inline thread_local cudaError_t lastError = cudaSuccess;
inline thread_local std::string lastMessage;

template <class Action>
cudaError_t guarded(const Action& action) {
  try {
    action();
    return cudaSuccess;
  } catch (const Error& error) {
    lastMessage = error.what();
    return lastError = error.code;
  }
}

template <class Action>
cudaError_t locked(const Action& action) {
  return guarded([&] {
    Lock lock(machine().mutex);
    action(machine(), lock);
  });
}

/// For a node that repeats a call of the runtime.
inline void rethrow(cudaError_t status) {
  if (status != cudaSuccess) throw Error(status, lastMessage);
}

inline cudaError_t refuse(cudaError_t code, const std::string& message) {
  return guarded([&] { throw Error(code, message); });
}

inline cudaError_t notSimulated(const char* feature) {
  return refuse(cudaErrorNotSupported, text("[simgpu] ", feature, " is not simulated"));
}

}  // namespace simgpu::runtime
