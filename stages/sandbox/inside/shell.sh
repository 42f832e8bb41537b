# shellcheck shell=bash
# This script runs one call of the tool `shell`. The next call takes up its folder, variables and functions.
exec 2>&1
__rota_command=$(cat)
exec </dev/null
# shellcheck source=/dev/null
. /tmp/.rota-shell 2>/dev/null
__rota_save() {
    { set +euvx; } 2>/dev/null
    local __rota_name
    for __rota_name in $(compgen -v); do
        case $__rota_name in
        __rota_* | BASH* | EPOCH* | *RANDOM | COMP_* | EUID | UID | PPID | SHELLOPTS | SHLVL | SECONDS | LINENO) ;;
        PIPESTATUS | FUNCNAME | GROUPS | DIRSTACK | HISTCMD | PWD | _) ;;
        *) declare -p "$__rota_name" ;;
        esac
    done >/tmp/.rota-shell
    { declare -f && umask -p && printf 'cd %q\n' "$PWD"; } >>/tmp/.rota-shell
}
trap '__rota_save 2>/dev/null' EXIT
eval "$__rota_command"
