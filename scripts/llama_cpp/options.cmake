# Included in llama.cpp's project. It is built at -O0, which is several times quicker, except what runs for each token.
function(lockstep_options)
    foreach(target ggml ggml-base ggml-cpu)
        target_compile_options(${target} PRIVATE -O3)
    endforeach()
    set_source_files_properties(src/llama-sampler.cpp common/sampling.cpp common/speculative.cpp
        TARGET_DIRECTORY llama llama-common PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
    foreach(target llama llama-common server-context)
        target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <cmath> <filesystem> <fstream> <functional>
            <map> <memory> <mutex> <random> <regex> <set> <sstream> <thread> <unordered_map> <vector>)
    endforeach()
endfunction()
cmake_language(DEFER CALL lockstep_options)
