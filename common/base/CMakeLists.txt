kvrelay_library(base
  DEPS absl::status absl::statusor absl::strings absl::str_format nlohmann_json::nlohmann_json
       Threads::Threads)
target_link_libraries(kvrelay_base PRIVATE spdlog::spdlog PkgConfig::utf8proc)
include(${PROJECT_SOURCE_DIR}/cmake/Version.cmake)
kvrelay_stamp(kvrelay_base version.cc)

# An object of its own, so that kvrelay-gpu-check can replace it.
set_source_files_properties(log.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
