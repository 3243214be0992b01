# The planner needs no torch, so that the command starts at once and runs anywhere.
file(GLOB_RECURSE planner_sources CONFIGURE_DEPENDS common/*.cpp galvatron/*.cpp layer_search/*.cpp)
add_library(shardwright_planner STATIC ${planner_sources})
target_link_libraries(shardwright_planner PUBLIC shardwright_support)

# sw.plan reads the rule table, so it is part of the plugin's library.
file(GLOB model_search_sources CONFIGURE_DEPENDS model_search/*.cpp profiling/*.cpp)
target_sources(shardwright_plugin PRIVATE ${model_search_sources})
target_link_libraries(shardwright_plugin PRIVATE shardwright_planner)
