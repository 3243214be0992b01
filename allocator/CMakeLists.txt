# One compilation a target: it takes a third of the time, and inlines the path of an allocation.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# The policy and the replay need neither torch nor CUDA.
add_library(
  shardwright_allocator_policy STATIC
  aliases.cpp
  cache.cpp
  cache_growth.cpp
  cache_view.cpp
  device_allocator.cpp
  heap.cpp
  lanes.cpp
  options.cpp
  pages.cpp
  private_pools.cpp
  stream_ordered.cpp)

add_library(shardwright_allocator_simulation STATIC simulated_device.cpp replay/pickle.cpp replay/replay.cpp
                                                    replay/snapshot.cpp replay/trace.cpp replay/workload.cpp)
target_link_libraries(shardwright_allocator_simulation PUBLIC shardwright_allocator_policy)

add_executable(shardwright-replay replay/main.cpp)
target_link_libraries(shardwright-replay PRIVATE shardwright_allocator_simulation)
set_target_properties(shardwright-replay PROPERTIES INSTALL_RPATH "")
install(TARGETS shardwright-replay DESTINATION shardwright)
