# What find_package(shardwright) needs, installed inside the Python package beside the library.
include(CMakePackageConfigHelpers)

file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml version_line REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+(\\.[0-9]+)+" package_version "${version_line}")
write_basic_package_version_file(${PROJECT_BINARY_DIR}/shardwrightConfigVersion.cmake VERSION ${package_version}
                                 COMPATIBILITY SameMinorVersion)
configure_file(${CMAKE_CURRENT_LIST_DIR}/shardwrightConfig.cmake.in ${PROJECT_BINARY_DIR}/shardwrightConfig.cmake @ONLY)

install(FILES ${PROJECT_BINARY_DIR}/shardwrightConfig.cmake ${PROJECT_BINARY_DIR}/shardwrightConfigVersion.cmake
        DESTINATION shardwright/cmake)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/plugin DESTINATION shardwright/include FILES_MATCHING PATTERN *.h PATTERN pch.h EXCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/plugin/shardwright.h DESTINATION shardwright/include)
