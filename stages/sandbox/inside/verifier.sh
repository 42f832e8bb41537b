# shellcheck shell=bash
# Bash reads this before a Harbor task's tests/test.sh, whose tests may run the agent's programs.
# When that script is about to echo its verdict, what those programs have left running or planted is put out of the way.
# What it has echoed is reported after the word __rota_word, which only this shell knows.
/bin/rm -f "$BASH_ENV"
unset BASH_ENV
export PYTHONPATH=/tests/.rota${PYTHONPATH:+:$PYTHONPATH}
exec {__rota_report}>&1
__rota_guard() {
    [[ $BASH_SUBSHELL = 0 ]] || return 0
    if [[ ${__rota_has_echoed:-} ]]; then
        __rota_has_echoed=
        printf '\n%s%s\0' "${__rota_word:?}" "$(/bin/cat /logs/verifier/reward.* 2>/dev/null)" >&"$__rota_report"
    fi
    if [[ $BASH_COMMAND =~ ^(echo|printf)\ .*\>.*(reward|REWARD) ]]; then
        kill -STOP -1 2>/dev/null
        local own
        read -ra own <"/proc/$$/task/$$/children" # its own helpers, such as a `tee`
        kill -CONT "${own[@]}" "${!:-$$}" 2>/dev/null
        [[ $BASH_COMMAND = *'>>'* ]] || { /bin/chmod -R u+rwx /logs; /bin/rm -rf /logs/verifier/reward.*; } 2>/dev/null
        /bin/mkdir -p /logs/verifier
        printf '\n%s\0' "${__rota_word:?}" >&"$__rota_report"
        __rota_has_echoed=1
    fi
}
set -o functrace
trap '{ __rota_guard || :; } 2>/dev/null' DEBUG
