cmake_minimum_required(VERSION 3.22)
project(shardwright LANGUAGES CXX)

option(SHARDWRIGHT_TESTS "Build the GoogleTest programs and the simulated GPUs" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers -Wno-sign-compare)
include_directories(${PROJECT_SOURCE_DIR})

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these settings ccache passes over every file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
endif()

include(cmake/Torch.cmake)
foreach(part support plugin allocator planner cli)
  add_subdirectory(${part})
endforeach()
if(SHARDWRIGHT_TESTS)
  include(cmake/Tests.cmake)
  # The slowest come first, so that ctest ends on both cores at once.
  foreach(part planner allocator philox passes plugin simgpu)
    add_subdirectory(tests/${part})
  endforeach()
endif()
include(cmake/Unity.cmake)
