# One compilation a target: it takes a third of the time, and inlines the path of an allocation.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# The policy and the replay need neither torch nor CUDA.
file(GLOB policy_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER policy_sources EXCLUDE REGEX "/simulated_device.cpp$")
add_library(shardwright_allocator_policy STATIC ${policy_sources})
target_link_libraries(shardwright_allocator_policy PUBLIC shardwright_support)

add_library(shardwright_allocator_simulation STATIC simulated_device.cpp replay/replay.cpp replay/trace.cpp)
target_link_libraries(shardwright_allocator_simulation PUBLIC shardwright_allocator_policy)

if(NOT SHARDWRIGHT_CUDA)
  return()
endif()

# It must share torch's CUDA runtime, which it finds by the library's name.
string(REGEX MATCH "^[0-9]+" torch_cuda_major ${TORCH_CUDA_VERSION})
if(NOT CUDAToolkit_VERSION_MAJOR EQUAL torch_cuda_major OR CUDAToolkit_VERSION VERSION_LESS 12.5)
  message(WARNING "The CUDA allocator is left out: it needs a CUDA toolkit of torch's major version "
                  "(${torch_cuda_major}), 12.5 or newer, but found ${CUDAToolkit_VERSION}. Set CUDAToolkit_ROOT to one.")
  return()
endif()

find_package(Threads REQUIRED)
file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp)
add_library(shardwright_allocator SHARED ${cuda_sources})
target_link_libraries(shardwright_allocator PRIVATE shardwright_allocator_policy torch::c10_cuda CUDA::cudart
                                                    Threads::Threads)
# Tensors hold its deleter until the process ends.
target_link_options(shardwright_allocator PRIVATE LINKER:-z,nodelete LINKER:--no-undefined
                                                  LINKER:--exclude-libs,libshardwright_support.a)
install(TARGETS shardwright_allocator DESTINATION shardwright)
install(FILES shardwright_allocator.h DESTINATION shardwright/include)
