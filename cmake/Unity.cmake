# Most of a file's compile time goes to parsing torch's headers, so files are compiled together: by folder, or in
# a release as Release.cmake says. Turn it off to rebuild single files.
option(SHARDWRIGHT_UNITY "Compile many files at once" ON)
if(NOT SHARDWRIGHT_UNITY)
  return()
endif()

if(CMAKE_BUILD_TYPE STREQUAL Release)
  include(${CMAKE_CURRENT_LIST_DIR}/Release.cmake)
  return()
endif()

get_target_property(sources shardwright_plugin SOURCES)
list(FILTER sources INCLUDE REGEX "^/.*\\.cpp$")
foreach(source IN LISTS sources)
  cmake_path(NORMAL_PATH source)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${source} TARGET_DIRECTORY shardwright_plugin PROPERTIES UNITY_GROUP ${group})
endforeach()
set_target_properties(shardwright_plugin PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
