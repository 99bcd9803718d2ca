# List the recipes
default:
    @just --list

# Run the main job on throwaway servers
demo:
    scripts/demo

# Check formatting and lints, and run the tests; arguments go to `cargo test`
test *args:
    scripts/test {{ args }}

# Time tgstate beside its peers
bench *args:
    scripts/bench {{ args }}

# Kill commands at random moments, and feed the parsers mutated input, for longer than CI does
endure kills="1000" seed="1":
    TGSTATE_TEST_ROUNDS={{ kills }} TGSTATE_TEST_SEED={{ seed }} scripts/test --test cli -- --nocapture crashes:: properties::
