# shellcheck shell=bash
# Bash reads this before a Harbor task's tests/test.sh, whose tests may run the agent's programs.
# When that script is about to echo its verdict, what those programs have left running or planted is put out of the way.
unset BASH_ENV
__rota_guard() {
    if [[ $BASH_SUBSHELL = 0 && $BASH_COMMAND =~ ^(echo|printf)\ .*\>.*(reward|REWARD) ]]; then
        kill -STOP -1 2>/dev/null
        [[ $BASH_COMMAND = *'>>'* ]] || { /bin/chmod -R u+rwx /logs; /bin/rm -rf /logs/verifier/reward.*; } 2>/dev/null
        /bin/mkdir -p /logs/verifier
    fi
    return 0
}
set -o functrace
trap '__rota_guard || :' DEBUG
