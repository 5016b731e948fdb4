# Measure baselines after an accepted change, and open a pull request with them.
name: kvgate baseline update

on:
  workflow_dispatch:
    inputs:
      profile:
        description: The profile whose baselines to measure
        type: choice
        options: [kvgate.toml, kvgate-nightly.toml]
      gates:
        description: A pytest mark expression. The nightly run needs "quality or perf"
        default: needle

permissions:
  contents: read

env:
  # The profile's `source`: the server must import the code that was checked out for this run.
  VLLM_FORK: ${{ github.workspace }}

jobs:
  measure:
    runs-on: self-hosted
    timeout-minutes: 1200
    steps:
      - name: Remove an earlier job's report, which a failed checkout would leave
        run: rm -rf kvgate-report baselines
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      # Build your engine here, such as into $VLLM_FORK/.venv. Checkout has removed the last one.
      - env:
          PROFILE: ${{ inputs.profile }}
          GATES: ${{ inputs.gates }}
        run: >-
          pytest tests_quality tests_perf -m "$GATES" --kv-profile="$PROFILE"
          --kv-update-baselines --kv-report=kvgate-report
      # A red run opens no pull request, but the cells that passed are kept.
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: baselines
          path: baselines
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: kvgate-report
          path: kvgate-report

  # Apart, so that no token that can write ever reaches the GPU runner.
  propose:
    needs: measure
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          name: baselines
          path: baselines
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git add baselines
          if git diff --cached --quiet; then echo "No baseline changed."; exit 0; fi
          branch="kvgate/baselines-$GITHUB_RUN_ID"
          git switch -c "$branch"
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit -m "Update kvgate baselines" -m "Measured at $GITHUB_SHA."
          git push origin "$branch"
          gh pr create --fill --base "$GITHUB_REF_NAME" --head "$branch"
