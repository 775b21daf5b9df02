"""`sublet completion`: scripts that complete commands and flags in a shell."""

from typing import Annotated, Literal

from cyclopts import Parameter

# For each shell, what completes the user's own command after `--`.
_OWN_COMMAND = {
    "bash": """
_sublet_or_command() {
  local i
  for ((i = 1; i < COMP_CWORD; i++)); do
    [[ ${COMP_WORDS[i]} == -- ]] || continue
    COMPREPLY=()
    if ((i + 1 == COMP_CWORD)) && [[ ${COMP_WORDS[COMP_CWORD]} != */* ]]; then
      mapfile -t COMPREPLY < <(compgen -c -- "${COMP_WORDS[COMP_CWORD]}")
    fi
    compopt -o default 2>/dev/null
    return
  done
  _sublet "$@"
}
complete -F _sublet_or_command sublet""",
    "zsh": """
_sublet_or_command() {
  local dashes=${words[(i)--]}
  if (( dashes < CURRENT )); then
    shift $dashes words
    (( CURRENT -= dashes ))
    _normal
  else
    _cyclopts_sublet "$@"
  fi
}
compdef _sublet_or_command sublet""",
    "fish": """
function __fish_sublet_own_command
    set -l words (commandline -opc)
    set -l own $words[(contains -i -- -- $words)..]
    complete -C (string join ' ' -- (string escape -- $own[2..]) (commandline -ct))
end
complete -c sublet -n 'contains -- -- (commandline -opc)' -f -a '(__fish_sublet_own_command)'""",
}


def completion(shell: Annotated[Literal["bash", "zsh", "fish"], Parameter(help="Your shell.")], /) -> None:
    """Print a script that completes commands and flags with Tab.

    For bash, add to ~/.bashrc: `source <(sublet completion bash)`
    """
    from sublet_cli import app

    print(app.build().generate_completion(shell=shell) + _OWN_COMMAND[shell])
