# Layout arithmetic needs no torch, so its tests build and run without one.
file(GLOB layout_sources CONFIGURE_DEPENDS layout/*.cpp)
add_library(shardwright_layout OBJECT ${layout_sources})

file(GLOB_RECURSE plugin_sources CONFIGURE_DEPENDS *.cpp ../ops/*.cpp ../passes/*.cpp)
list(FILTER plugin_sources EXCLUDE REGEX "/(layout|cuda)/[^/]+$")
add_library(shardwright_plugin SHARED ${plugin_sources})
set_target_properties(shardwright_plugin PROPERTIES OUTPUT_NAME shardwright)
target_link_libraries(shardwright_plugin PRIVATE shardwright_layout PUBLIC torch::cpu)
# ATen/ops/*.h then declare one operator each.
target_compile_definitions(shardwright_plugin PRIVATE AT_PER_OPERATOR_HEADERS USE_DISTRIBUTED)
target_precompile_headers(shardwright_plugin PRIVATE pch.h)
target_compile_options(shardwright_plugin PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden)
target_link_options(shardwright_plugin PRIVATE -Wl,-Bsymbolic-functions -Wl,--no-undefined)
include(../ops/cuda/engines.cmake)
install(TARGETS shardwright_plugin DESTINATION shardwright)
include(../cmake/Package.cmake)
add_subdirectory(../cpp_examples cpp_examples)
