# The target `flashinfer`: the headers in the wheel whose version and SHA-256 are in pin.txt.

file(STRINGS pin.txt pin)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pin.txt)
string(REGEX MATCH "^[^ ]+" version "${pin}")

set(name flashinfer_python-${version})
if(KVRELAY_FLASHINFER_DIR)
  set(root ${KVRELAY_FLASHINFER_DIR})
elseif(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(root $ENV{XDG_CACHE_HOME}/kvrelay/${name})
else()
  set(root $ENV{HOME}/.cache/kvrelay/${name})
endif()
# This path also proves the version. The adapter uses templates that change between releases.
set(licence ${root}/${name}.dist-info/licenses/LICENSE)
if(NOT EXISTS ${licence})
  message(FATAL_ERROR "FlashInfer ${version} is not in ${root}. Run scripts/build --preset dist, "
          "which fetches it, or unzip PyPI's ${name}-py3-none-any.whl and name the folder in "
          "-DKVRELAY_FLASHINFER_DIR. -DKVRELAY_FLASHINFER=OFF builds without it.")
endif()

add_library(flashinfer INTERFACE)
target_include_directories(flashinfer SYSTEM INTERFACE ${root}/flashinfer/data/include)
target_compile_definitions(flashinfer INTERFACE KVRELAY_FLASHINFER_VERSION="${version}")

# cmake/xgrammar has begun this file.
file(READ ${licence} apache)
file(APPEND ${PROJECT_BINARY_DIR}/copyright
     "\n\nThe programs contain an attention kernel of FlashInfer ${version} (Copyright (c) 2023 by "
     "FlashInfer team), under the Apache License 2.0. They contain none of the third-party "
     "components that the end of its licence lists:\n\n${apache}")
