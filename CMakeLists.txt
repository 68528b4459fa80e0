cmake_minimum_required(VERSION 3.18)
project(aicomp LANGUAGES NONE)

# The package is python/aicomp, with three top-level folders inside it. A checkout has links to them there.
set(folders dialects passes tools)

if(SKBUILD_STATE STREQUAL "editable")
  file(WRITE "${PROJECT_BINARY_DIR}/aicomp-checkout.pth" "${PROJECT_SOURCE_DIR}/python\n")
  install(FILES "${PROJECT_BINARY_DIR}/aicomp-checkout.pth" DESTINATION .)
else()
  set(sources FILES_MATCHING PATTERN "*.py" PATTERN "*.mlir" REGEX "[.](jinja|css|js)$" PATTERN "py.typed"
    PATTERN "__pycache__" EXCLUDE)
  list(JOIN folders "|" links)
  install(DIRECTORY python/aicomp DESTINATION . ${sources} REGEX "/python/aicomp/(${links})$" EXCLUDE)
  install(DIRECTORY ${folders} DESTINATION aicomp ${sources})
endif()

if(NOT SKBUILD)
  find_package(Python 3.14 REQUIRED COMPONENTS Interpreter)
  add_custom_target(
    check-aicomp
    COMMAND Python::Interpreter bootstrap.py test --here
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    USES_TERMINAL VERBATIM)
endif()
