# Text, files and JSON for every other part. It needs no torch.
find_path(NLOHMANN_JSON_INCLUDE_DIR nlohmann/json.hpp PATHS ${PYTHON_MODULE_PATH} PATH_SUFFIXES nlohmann_json/include)
if(NOT NLOHMANN_JSON_INCLUDE_DIR)
  message(
    FATAL_ERROR
      "shardwright needs the header nlohmann/json.hpp, and it was not found. Install it with one of\n"
      "  apt-get install nlohmann-json3-dev\n"
      "  conda install -c conda-forge nlohmann_json\n"
      "  ${Python_EXECUTABLE} -m pip install nlohmann-json==3.12.0\n"
      "On a machine without a network, copy the folder nlohmann/ from one that has it, such as "
      "/usr/include/nlohmann, to DIR/nlohmann, and build with CMAKE_INCLUDE_PATH=DIR in the environment.")
endif()

file(GLOB support_sources CONFIGURE_DEPENDS *.cpp)
add_library(shardwright_support STATIC ${support_sources})
target_include_directories(shardwright_support SYSTEM PUBLIC ${NLOHMANN_JSON_INCLUDE_DIR})
